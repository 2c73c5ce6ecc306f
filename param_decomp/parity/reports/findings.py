"""What a check can find, as typed values. `wording.py` turns each into a sentence for people."""

import dataclasses
import enum
from enum import auto
from typing import Any


class Kind(enum.Enum):
    """The kinds of finding. A leaf's say why it did not pass, and caveats go with a whole report."""

    # A leaf's structure.
    MISSING = auto()
    EXTRA = auto()
    UNREADABLE = auto()
    SHAPE = auto()
    DTYPE = auto()
    OBJECT_ARRAY = auto()
    OBJECTS_DIFFER = auto()
    CONTAINER = auto()
    STATIC_FIELD = auto()
    EMPTY_MASK = auto()
    NO_SHARED_PATH = auto()
    ARRAY_NOT_FOUND = auto()
    ARRAY_MISPLACED = auto()
    ARRAY_UNEXPECTED = auto()
    ONLY_SUMMARISED = auto()

    # A pin's inputs.
    INPUT_GONE = auto()
    INPUT_NEW = auto()
    INPUT_RETYPED = auto()
    EXACT_INPUT_DIFFERS = auto()
    NONFINITE_MOVED = auto()
    NORM_MOVED = auto()
    HOLDS_OTHER_INPUT = auto()
    INPUT_REORDERED = auto()

    # Why a leaf's values did not pass. One of these comes first among its findings.
    VALUES_DIFFER = auto()
    ANOTHER_FORMULA = auto()
    LESS_PRECISE = auto()
    OVERFLOWS = auto()
    RAISES = auto()
    BEYOND_TIES = auto()
    LOSES_PRECISION_ON_DEVICE = auto()
    FLIPPED_DECISION = auto()
    SWAMPED = auto()
    LOST_ELEMENT = auto()
    LOST_TABLES = auto()
    TABLE_AS_NOISE = auto()
    FIT_TO_FEW_OUTPUTS = auto()
    FACTOR_OF_ONE = auto()
    QUANTISER_WITHOUT_TRACE = auto()
    TOO_COARSE = auto()

    # The particulars that follow it.
    WORST_ELEMENT = auto()
    TIMES_THE_NOISE = auto()
    ERRORS_IN_A_BOX = auto()
    ERRORS_SCATTERED = auto()
    ERRORS_SPREAD = auto()
    ONLY_SMALL_ELEMENTS = auto()

    # Why a check could not be made at all.
    OUT_OF_TIME = auto()
    NOT_REPEATABLE = auto()
    DISAGREES_WITH_OPERATIONS = auto()
    ONLY_NOISE = auto()
    ALL_BLANK = auto()
    BROKEN_RULE = auto()
    CONVERT_COMPUTES = auto()
    CONVERT_DROPS = auto()
    CONVERT_COPIES = auto()
    CONVERTED_LEAF_RESHAPED = auto()

    # Caveats: a true pass, but at a coarser resolution than usual.
    HALF_PRECISION_ONLY = auto()
    UPDATE_LOST = auto()
    REVISION_UNCHANGED = auto()
    CONSTRUCTOR_NOT_COMPARED = auto()
    CANDIDATES_DEVICE_NOISE = auto()
    UNMEASURED_LEAVES = auto()
    MOSTLY_FLIPS = auto()
    ILL_CONDITIONED = auto()
    AGAINST_ZEROS = auto()
    PYTORCH_SUMS_COARSELY = auto()
    NO_BACKWARD_PASS = auto()
    NOT_COMPILED = auto()
    BUFFERS_UNKNOWN = auto()
    DRIFT_ALLOWED_FOR = auto()
    REFERENCE_HELD_WITH_DRIFT = auto()
    STORED_WEAKENING = auto()

    # Caveats that are raised as Python warnings too.
    UNDER_ATOL = auto()
    LOWER_PRECISION_REQUESTED = auto()
    UNKNOWN_DEVICE = auto()
    FRAGILE_DECISION = auto()
    SWAMPED_LEAF = auto()
    NO_TRAIL = auto()

    # Caveats that say why a check did not run in a simulated device's arithmetic.
    FAILS_ON_CPU = auto()
    CANDIDATE_UNTRACEABLE = auto()
    CANDIDATE_IS_PYTORCH = auto()
    NOTHING_TO_SIMULATE = auto()
    NO_RULE_TO_SIMULATE = auto()
    DEVICE_LACKS_FLOAT64 = auto()
    DIFFERS_BY_BACKEND = auto()

    # Caveats that say what holds for other inputs than the given ones.
    PROVED = auto()
    COUNTEREXAMPLE = auto()

    # Caveats that are only notes.
    CONSTANT_ARGUMENTS = auto()
    NOT_PROVED = auto()
    SEARCHED = auto()
    NOT_EXPLORED = auto()
    ONE_SIDED = auto()
    AXES_OF_ONE = auto()
    SIZE_NEVER_GREW = auto()
    LONE_UPCAST = auto()
    REFERENCE_UNTRACEABLE = auto()
    NO_WIDE_RUN = auto()
    VALUES_ONLY = auto()
    PIN_WITHOUT_WIDE_RESULT = auto()
    NOT_COMPUTED_BY_JAX = auto()
    KERNEL_REPLACED = auto()
    STATISTICS_NOT_RETURNED = auto()
    ALL_NAN = auto()
    BLANK_LEAVES = auto()
    EQUAL_UNDER_ATOL = auto()
    IGNORED_ATTRIBUTES = auto()
    ANY_DTYPE_WOULD_COMPARE = auto()
    UNCOPIED_ARGUMENTS = auto()
    MATCHES_BY_VALUE = auto()
    NO_MATCH_SOUGHT = auto()
    MATCHED_AFTER_ROUNDING = auto()
    ONLY_PIN_OUTPUTS = auto()
    JUDGED_BY_PIN = auto()
    UNKNOWN_OPERATION = auto()
    VANISHING_LEAF = auto()
    UNCHECKED_ELEMENTS = auto()
    MADE_ELSEWHERE = auto()
    NOISE_NOT_STORED = auto()
    NARROWED = auto()
    INPUTS_MOVED_BY_ROUNDING = auto()
    JUDGED_BY_LIVE_REFERENCE = auto()
    INPUTS_CHANGED_WITH_LIBRARIES = auto()
    GENERATOR_NOT_RUN = auto()
    GENERATOR_MOVED = auto()
    LOOSER_ON_DEVICE = auto()
    FLIPS_EXCUSED = auto()
    ROUNDED_CONSTANT = auto()
    CONSTANT_AS_PINNED = auto()
    ROUNDED_TABLE = auto()
    MAGNIFIED_CONSTANT = auto()
    LOST_CONSTANTS = auto()
    FORMULA_NOT_COMPARED = auto()
    PRECISION_NOT_SEARCHED = auto()
    NEARER_THE_TRUTH = auto()
    ROUNDING_DOES_NOT_EXPLAIN = auto()
    REFERENCE_CHANGED = auto()
    MACHINE = auto()
    LOADER_AT_FAULT = auto()
    OWN_OUTPUTS = auto()
    MUTATION_LOST_UNDER_JIT = auto()
    BUFFERS_WITHOUT_GRADIENT = auto()
    PYTORCH_WITHOUT_GRADIENT = auto()
    NUMBER_LEAVES_PYTORCH = auto()
    PYTORCH_OBJECT_IGNORED = auto()
    MAPPED_BACK = auto()
    NOT_MAPPED_BACK = auto()
    STORED_NOTE = auto()


@dataclasses.dataclass(frozen=True, init=False)
class Finding:
    """One thing that a check found. `details` are the names and numbers that its sentence needs."""

    kind: Kind
    details: dict[str, Any]

    def __init__(self, kind: Kind, /, **details: Any) -> None:
        vars(self).update(kind=kind, details=details)
