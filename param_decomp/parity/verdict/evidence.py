"""The numbers that the questions about a leaf give. None of them is a verdict."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Score:
    """The share of a tolerance that some errors use, so that 1 is the limit."""

    used: float
    # The same without the errors that lie within the reach of a decision which rounding can flip.
    used_without_flips: float


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What is known of one leaf. A question that was not asked, or could not be, has no score."""

    # The outputs as they are, element by element.
    direct: Score
    # Is it the same formula? Both programs in wider floats, element by element.
    formula: Score | None = None
    # Is it as precise? The candidate's own error beside the reference's, by row and as a whole.
    precision: Score | None = None
    # Whether the formula agrees only under a reading that could have absorbed a bug.
    is_formula_doubtful: bool = False
