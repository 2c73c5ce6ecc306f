"""What the readers refuse, so that a bad file costs little time and memory. docs/pins.md lists these."""

# A leaf takes about 200 bytes, so this is room for 300,000 of them.
MANIFEST_BYTES = 64 << 20
# The keys on a leaf's path. An optimiser's state around a deep model needs about 12.
NESTING = 100
# What the compressed members of one archive may unpack to. Uncompressed data is bounded by its file.
UNPACKED_BYTES = 8 << 30
# A plain array's header takes 128 bytes, and np.load stops at 10,000.
NPY_HEADER_BYTES = 1 << 16


class Damaged(Exception):
    """A file's content cannot be used. Whoever knows the file's path turns this into a `PinError`."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy
