"""Every exception that the framework raises on purpose."""

from typing import Any


class _VerdictError(AssertionError):
    """A verdict other than a pass. `report` is the `Report` behind it."""

    def __init__(self, report: Any) -> None:
        super().__init__(report)
        self.report = report


class Mismatch(_VerdictError):
    """The two sides differ by more than the tolerance."""


class Inconclusive(_VerdictError):
    """The check cannot tell: a decision flipped, or rounding noise swamps the result."""


class PreconditionFailed(Exception):
    """A check cannot be made. Its edge records the `report`, and raises that as the verdict."""

    def __init__(self, report: Any) -> None:
        super().__init__(report)
        self.report = report


class DonationError(AssertionError):
    """A donation is unsafe, or did not happen."""


class DispatchError(AssertionError):
    """A function waited for the device, or compiled more often than allowed."""


class CollectiveError(AssertionError):
    """Devices or ranks do not issue the same collectives in the same order."""


class UnusableError(Exception):
    """The input or the set-up cannot be used. The command prints the message and exits with status 2."""


class PinError(UnusableError):
    """A pin or array file is missing, stale, damaged or unreadable."""


class RevisionError(UnusableError):
    """`at` cannot give a function as it was at a git revision, or under a release of a library."""


class Damaged(Exception):
    """A file's content cannot be used. Whoever knows the file's path turns this into a `PinError`."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy
