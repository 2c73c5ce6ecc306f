"""The sentence for each kind of finding. It is a template or a function that takes the details."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from .findings import Finding, Kind
from .text import count_of, first_few, printable

Sentences = Mapping[Kind, str | Callable[..., str]]

# As many names as keep a note to a line or two.
_MOST_NAMED = 5
_UNDER_ATOL = "{} lies wholly under atol, so even a wrong sign would pass; give a smaller atol"
_UNDO_IT_YOURSELF = (
    "\nhave the candidate return this leaf in the reference's layout, or leave it out of the results of both "
    "sides. One that is mutated must be returned instead"
)


def sentence(finding: Finding) -> str:
    """Put a finding into words. The result may have several lines."""
    wording = ALL_SENTENCES[finding.kind]
    return printable(
        wording.format(**finding.details) if isinstance(wording, str) else wording(**finding.details)
    )


def sentences(findings: Iterable[Finding], table: Sentences) -> tuple[str, ...]:
    """Put into words those findings that have a row in `table`, each once."""
    return tuple(dict.fromkeys(sentence(finding) for finding in findings if finding.kind in table))


def _names(names: Sequence[str]) -> str:
    return ", ".join(first_few([name or "value" for name in names], _MOST_NAMED))


def _percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 1 else f"{share:.0%}"


def _lines(heading: str, lines: Sequence[str], indent: str = "") -> str:
    return "\n".join([f"{heading}:", *(indent + line for line in first_few(lines))]) if lines else heading


def _how_many(count: int, size: int, signature: str, together: bool) -> str:
    verb = "are off together" if together else "differ"
    return f"{count:,} of {count_of(size, 'element')} {verb} ({signature})"


def _another_formula(count: int, size: int, signature: str, together: bool) -> str:
    return f"another formula: with both run wider, {_how_many(count, size, signature, together)}"


def _worst_element(
    index: tuple[int, ...], actual: str, expected: str, error: float | None, limit: str
) -> str:
    """`error` is None for an exact dtype, NaN where both sides are NaN, and else infinite if either is."""
    values = f"worst at {index}: actual {actual}, expected {expected}"
    if error is None:
        return f"{values}, limit 0 (this dtype is exact)"
    if math.isnan(error):
        return f"{values}; NaN never agrees unless allow_nan=True"
    if math.isinf(error):
        return f"{values}; NaN and infinities must match in place and sign"
    return f"{values}, off by {error:.3g}, limit {limit}"


def _less_precise(
    times: float, limit: float, row: tuple[int, ...], row_times: float, row_limit: float
) -> str:
    if times <= limit:
        return f"same formula, {row_times:.3g} times less precise in row {row} (limit {row_limit:.2g})"
    whole = f"same formula, {times:.3g} times less precise than the reference (limit {limit:.2g})"
    return f"{whole}\nrow {row} is the worst, at {row_times:.3g} times" if row else whole


def _flipped_decision(decisions: Sequence[str]) -> str:
    return (
        _lines("a decision that rounding can flip explains all of the difference", decisions, "  ")
        + "\nchoose inputs further from the tie, or make the decision once and pass it to both sides"
    )


def _off_by(error: float, used: float) -> str:
    times = f", {used:,.0f} times the tolerance" if math.isfinite(used) else ""
    return f"is off by {error:.1e} of its size{times}"


def _objects_differ(found: str, expected: str, may_hold_arrays: bool) -> str:
    advice = "\nIf it holds arrays, register it as a pytree." if may_hold_arrays else ""
    return f"found {found}, expected {expected}{advice}"


def _blank(names: Sequence[str]) -> str:
    return (
        f"nothing was learnt from {_names(names)}: every element is zero, infinite or NaN on both sides, as "
        "it would be for any two programs that underflow or overflow"
    )


def _untraceable(reason: str, may_be_pytorch: bool) -> str:
    advice = "; if it is PyTorch code, wrap it in parity.from_torch" if may_be_pytorch else ""
    return f"the reference cannot be traced ({reason}), so the noise is what the problem justifies{advice}"


def _lower_precision(
    products: Sequence[tuple[str, str]], effects: Sequence[tuple[str, str, float, float, str]]
) -> str:
    """Each product is a line and its remedy. Each effect is a device, a leaf, its error, share and format."""
    devices: dict[str, list[str]] = {}
    for device, name, error, used, product in effects:
        devices.setdefault(f"{name} {_off_by(error, used)}, in {product}", []).append(device)
    return "\n".join(
        [
            "the candidate asks for less precision than the reference, which shows only on another device",
            *first_few([f"{line}\n    {remedy}" for line, remedy in products]),
            *(f"simulated {', '.join(names)}: {effect}" for effect, names in devices.items()),
        ]
    )


def _fragile_decision(names: Sequence[str], line: str) -> str:
    others = f" and {count_of(len(names) - 1, 'other leaf', 'other leaves')}" if names[1:] else ""
    return (
        f"a fragile decision reaches {names[0]}{others}: {line}. Another machine may flip it; "
        "choose inputs further from the tie, or pass the decision in as an argument"
    )


def _unknown_operation(place: str, has_program: bool) -> str:
    inside = ", and the program inside it was not followed" if has_program else ""
    return f"an operation has no noise rule, so it was given a cautious default{inside}: {place}"


def _looser(device: str, factor: float, holds_formula: bool) -> str:
    formula = ", while the formula is still held to that one" if holds_formula else ""
    return (
        f"on {device} the outputs are held to a limit up to {factor:,g} times looser than their own "
        f"machine's{formula}"
    )


def _nearer_the_truth(name: str, truth: str, candidate: float, reference: float, is_another: bool) -> str:
    nearer = "candidate" if candidate < reference else "reference"
    is_clear = max(candidate, reference) > 2 * min(candidate, reference)
    return (
        f"against the {truth} run in float64, {name} is off by {candidate:.2g} in the candidate and "
        f"{reference:.2g} in the reference (root mean square): "
        + (f"the {nearer} is nearer the truth" if is_clear else "neither is nearer")
        + (". They differ in float64 too, so they compute different things" if is_another else "")
    )


def _reference_changed(has_trail: bool) -> str:
    rest = " but the pin's trail" if has_trail else ", and the line cannot be found"
    return (
        "the reference has changed too: it does not give these outputs, so no old program is left to "
        f"compare with{rest}. Look for a change in code that both sides share"
    )


def _generator_moved(names: Sequence[str], command: str) -> str:
    checked = "the generator has moved to another tree, so the stored inputs were checked through convert"
    if not names:
        return f"{checked}; {command} carries the pin over"
    return f"{checked}. It has other values for {_names(names)}, so {command} needs --convert"


def _machine(changes: Sequence[str]) -> str:
    if not changes:
        return "the pin was recorded with the same versions, CPU, flags and settings as here"
    return "\n".join(["the pin was recorded under other conditions, which excuses no difference:", *changes])


def _constant_arguments(names_by_value: Mapping[str, Sequence[str]]) -> str:
    groups = (f"all {word}: {', '.join(first_few(some, 3))}" for word, some in names_by_value.items())
    return f"{'; '.join(groups)}. A fault can hide there, and `parity check --explore` varies them"


def _proved(chance: float, names: Sequence[str]) -> str:
    given = f", with {_names(names)} as given" if names else ""
    return (
        f"proved: the same function of real numbers for all arrays of these shapes{given} "
        f"(the chance of a false proof is at most {chance:.1e})"
    )


def _not_proved(obstacle: str, differences: Sequence[str]) -> str:
    heading = (
        f"not proved, which is no failure ({obstacle})" if obstacle else "not proved, which is no failure"
    )
    return _lines(f"{heading}. These differ without effect here", differences) if differences else heading


def _searched(count: int, rejected: int, left: int) -> str:
    parts = [
        f"no counterexample among {count_of(count, 'other input')}" if count else "no other input counted"
    ]
    if rejected:
        parts.append(f"{rejected} could not be judged, as at a tie or where the reference overflows")
    if left:
        parts.append(f"{left} were left unchecked, for which raise search_calls in [tool.parity]")
    return "; ".join(parts)


def _not_explored(error: str | None) -> str:
    if error is None:
        return "not explored: the pin is frozen or was opened from its file alone, so it has no reference"
    cause = f"raised {error}" if error else "does not give the pinned outputs"
    return f"not explored: the pin's reference {cause}"


def _one_sided(comparisons: Sequence[tuple[str, str]]) -> str:
    lines = list(dict.fromkeys(f"{place}\n  {outcome}" for place, outcome in comparisons))
    return _lines("these were never seen to go the other way", first_few(lines, _MOST_NAMED))


def _size_never_grew(symbol: str, size: int, error: str) -> str:
    cause = f": the reference raised {error}" if error else ""
    return f"{symbol} of shapes= was never checked above {size}{cause}"


OF_A_LEAF: Sentences = {
    Kind.MISSING: "structure: missing; expected {expected}",
    Kind.EXTRA: "structure: extra; found {found}, expected nothing",
    Kind.UNREADABLE: "the {side} leaf {problem}",
    Kind.SHAPE: "shape {found}, expected {expected}",
    Kind.DTYPE: "dtype {found}, expected {expected}",
    Kind.OBJECT_ARRAY: "an object array that holds arrays; compare its .tolist()",
    Kind.OBJECTS_DIFFER: _objects_differ,
    Kind.CONTAINER: "structure: {found}, expected {expected}",
    Kind.STATIC_FIELD: "structure: static field {key} is {found}, expected {expected}",
    Kind.EMPTY_MASK: "the mask leaves no element to compare",
    Kind.NO_SHARED_PATH: lambda matched, total: (
        f"structure: the trees share no path. Matched by value, {matched} of "
        f"{count_of(total, 'expected array')} lie in the actual ones"
    ),
    Kind.ARRAY_NOT_FOUND: "expected {name} ({signature}) is in no actual array",
    Kind.ARRAY_MISPLACED: lambda name, places: f"expected {name} is in {' and in '.join(places)}",
    Kind.ARRAY_UNEXPECTED: "actual {name} ({signature}) holds no expected array",
    Kind.ONLY_SUMMARISED: "structure: only summarised, and the {side} file is no pin with it",
    Kind.INPUT_GONE: "gone; the pin has {stored}",
    Kind.INPUT_NEW: "new, {now}; not in the pin",
    Kind.INPUT_RETYPED: "now {now}; the pin has {stored}",
    Kind.EXACT_INPUT_DIFFERS: "its values differ, and this dtype is exact",
    Kind.NONFINITE_MOVED: "its NaN or infinities are not where they were",
    Kind.NORM_MOVED: "moved by {share:.3g} of its norm, where rounding explains {limit:.3g}",
    Kind.HOLDS_OTHER_INPUT: "it holds what {name} held",
    Kind.INPUT_REORDERED: "it holds the same values in another order, as if transposed",
    Kind.VALUES_DIFFER: _how_many,
    Kind.ANOTHER_FORMULA: _another_formula,
    Kind.LESS_PRECISE: _less_precise,
    Kind.OVERFLOWS: "same formula, but it overflows or gives NaN where the reference does not",
    Kind.BEYOND_TIES: "its entries add up to {found}, and the reference's to {expected} however its "
    "ties are broken. A comparison with the largest or the k-th value keeps every tied entry",
    Kind.RAISES: "it raises where the reference does not: {error}",
    Kind.LOSES_PRECISION_ON_DEVICE: lambda error, used: (
        f"outside checks, where no matmul_precision is set, it {_off_by(error, used)}"
    ),
    Kind.FLIPPED_DECISION: _flipped_decision,
    Kind.SWAMPED: "rounding noise swamps it ({relative:.2g} of its size), so a wrong program would pass too\n"
    "compare fewer steps or a statistic, or use better-conditioned inputs or a wider dtype",
    Kind.LOST_ELEMENT: "same formula, but less precise: it loses an element that the reference keeps",
    Kind.LOST_TABLES: "the pinned reference, which is gone, held rounded arrays that the candidate does not, "
    "and their rounding could hide a bug\n"
    "have the candidate hold the same arrays, or check it against a reference that still runs",
    Kind.TABLE_AS_NOISE: "the two agree only within the rounding of {table}, which only the {side} holds, "
    "and that could hide a bug\nstore that array in float32, or pass it to both sides as an argument",
    Kind.FIT_TO_FEW_OUTPUTS: "the two agree only if their rounded constants are fitted, and so few outputs "
    "can be fitted to a bug too\nreturn more elements, such as the values before they are summed",
    Kind.FACTOR_OF_ONE: "the two agree only if a factor of 1 in the {side} stands for another number "
    "({place}). Half precision rounds both 0.999 and 1.001 to 1, so a decay is lost there, and its sign "
    "cannot be told\ncompute that line in float32",
    Kind.QUANTISER_WITHOUT_TRACE: "on float32 arguments the two differ by about one step of a quantiser. "
    "That is a bug, or a rounding inside the reference, which cannot be traced\n"
    "write the reference in JAX or wrap it in parity.from_torch, or check in float32",
    Kind.TOO_COARSE: lambda smallest: (
        f"an error of {_percent(smallest)} of the values would pass too\n"
        "check in float32, or against a reference that JAX can trace"
    ),
    Kind.ALL_BLANK: lambda names: (
        f"{_blank(names)}\nchoose inputs that give other values, such as weights that are not zero"
    ),
    Kind.WORST_ELEMENT: _worst_element,
    Kind.TIMES_THE_NOISE: "the error is {peak:.3g} times the noise at worst (limit {limit:.3g}), and "
    "{rms:.3g} times in root mean square (limit {rms_limit:.3g})",
    Kind.ERRORS_IN_A_BOX: "it is local: the large errors all lie in [{box}]",
    Kind.ERRORS_SCATTERED: "it is local: {count:,} scattered elements stand out, and the rest are within "
    "the noise",
    Kind.ERRORS_SPREAD: "it is spread: {share:.0%} of the elements are over 3 times the noise",
    Kind.ONLY_SMALL_ELEMENTS: "no error is over {error:.1g}, which beside most elements is only rounding; "
    "if the smallest need no precision of their own, give an atol",
    Kind.OUT_OF_TIME: "{account}\ncheck fewer layers, steps or rows; measure once in a pin; give rtol and "
    "atol, which need no measuring; or raise measure_seconds in [tool.parity]",
    Kind.NOT_REPEATABLE: "the reference is refused: two calls on the same arguments gave different results, "
    "so it has hidden randomness or state. Pass the key, the seed or the state in as an argument",
    Kind.DISAGREES_WITH_OPERATIONS: "the reference is refused: it disagrees with its own operations, "
    "evaluated one by one (shown as actual). Either the compiler miscompiled it, or it depends on hidden "
    "state such as np.random. Try it without jit or on another jax version, and pass any randomness in as "
    "an argument",
    Kind.ONLY_NOISE: "every output is rounding noise and nothing else, so a wrong program would pass too\n"
    "return something that is not zero in exact arithmetic",
    Kind.BROKEN_RULE: "{message}",
    Kind.CONVERT_COMPUTES: "it cannot be mapped back, since convert computes or casts the candidate's "
    "{name}, and only moves can be undone" + _UNDO_IT_YOURSELF,
    Kind.CONVERT_DROPS: "it cannot be mapped back, since convert drops elements of the arrays that it makes "
    "the candidate's {name} from" + _UNDO_IT_YOURSELF,
    Kind.CONVERT_COPIES: "it cannot be mapped back, since convert copies elements of {name} to several "
    "places, and the candidate's values there differ. If that is not meant, mend convert or keep the copies "
    "tied. If they are gradients, use grad=True, which sums them" + _UNDO_IT_YOURSELF,
    Kind.CONVERTED_LEAF_RESHAPED: "it cannot be mapped back, since the candidate removes {name} or gives it "
    "another shape" + _UNDO_IT_YOURSELF,
}

WEAKENINGS: Sentences = {
    Kind.HALF_PRECISION_ONLY: lambda names, smallest: (
        f"only half precision's noise could judge {_names(names)}, so the smallest error that would have "
        f"been seen is {_percent(smallest)} of the values, if it is spread over them"
    ),
    Kind.UNMEASURED_LEAVES: lambda names, smallest: (
        f"no noise could be measured for {_names(names)}, so the smallest error that would have been seen "
        f"is the fixed tolerance, {_percent(smallest)} of their root mean square"
    ),
    Kind.CANDIDATES_DEVICE_NOISE: lambda device, smallest: (
        f"no program of the reference gives these outputs, so the noise of {device} was measured on the "
        f"candidate. The smallest loss of precision that would have been seen there is {_percent(smallest)}"
    ),
    Kind.MOSTLY_FLIPS: lambda name, smallest: (
        f"the formula of {name} is the same, but decisions flip in most of it, so the smallest loss of "
        f"precision that would have been seen is {_percent(smallest)} of the values"
    ),
    Kind.ILL_CONDITIONED: lambda name, smallest: (
        f"the formula of {name} is the same, but only the problem's conditioning bounds its noise, so the "
        f"smallest loss of precision that would have been seen is {_percent(smallest)} of the values"
    ),
    Kind.AGAINST_ZEROS: "{name} is compared with zeros by the candidate's own noise, so the smallest error "
    "that would have been seen is {size:.1e}",
    Kind.PYTORCH_SUMS_COARSELY: lambda name, smallest: (
        f"PyTorch's {name} is further from its operations, replayed in JAX, than their noise explains, as if "
        f"a kernel summed in half precision. The smallest error that was sure to be seen is "
        f"{_percent(smallest)} of the values; check in float32 too"
    ),
    Kind.UPDATE_LOST: lambda names, share: (
        f"the update of {_names(names)} is lost in the rounding of the weights: "
        + (f"an error of {_percent(share)} of it" if share < 1 else "leaving all of it out")
        + " could pass. Have both sides return the updates in place of the weights, or skip the warm-up"
    ),
    Kind.CONSTRUCTOR_NOT_COMPARED: "the constructor of {name} has changed, and only one version of it built "
    "the argument of both sides, so a slip in it would pass. Build the reference's with parity.at, and have "
    "convert put its arrays into one that is built today",
    Kind.REVISION_UNCHANGED: "the function was compared with itself: every file that it imports is the same "
    "at {revision} as in the working tree. If the change has been committed, name the revision before it",
    Kind.NO_BACKWARD_PASS: lambda names: (
        f"JAX derives no backward pass for {_names(names) or 'all arguments at once'}, so it has no "
        "collectives to check; if the program is never differentiated, pass grad=False"
    ),
    Kind.NOT_COMPILED: "a program on an AbstractMesh cannot be compiled, so only its jaxpr was compared",
    Kind.BUFFERS_UNKNOWN: "the device does not say where its buffers lie, so a deleted one counts as reused",
    Kind.DRIFT_ALLOWED_FOR: "the drift of the inputs was added to the pin's noise, so a relative error under "
    "{smallest:.1e} would pass; {command} pins the present inputs",
    Kind.REFERENCE_HELD_WITH_DRIFT: "the reference is not known to be the pinned program, and was held to "
    "the pin with the inputs' drift added to the noise, so a relative error under {smallest:.1e} in code "
    "that both sides share would pass; {command} pins the present inputs",
    Kind.NOT_EXPLORED: _not_explored,
    Kind.STORED_WEAKENING: "{text}",
}

WARNINGS: Sentences = {
    Kind.UNDER_ATOL: lambda names: _UNDER_ATOL.format(_names(names)),
    Kind.LOWER_PRECISION_REQUESTED: _lower_precision,
    Kind.UNKNOWN_DEVICE: "the device {device} is unknown, so its arithmetic was taken to be like that of "
    "{like}\nto confirm that, add to [tool.parity.devices] in pyproject.toml: "
    'mine = {{ like = "{like}", kinds = ["{device}"] }}',
    Kind.FRAGILE_DECISION: _fragile_decision,
    Kind.SWAMPED_LEAF: "rounding noise swamps {name}, so every check of it is inconclusive",
    Kind.NO_TRAIL: "the pin has no trail, so only a reference that still runs can locate a failure: {reason}",
}

NOT_SIMULATED: Sentences = {
    Kind.FAILS_ON_CPU: "it does not pass on the CPU",
    Kind.CANDIDATE_UNTRACEABLE: "JAX cannot trace the candidate ({reason})",
    Kind.CANDIDATE_IS_PYTORCH: "the candidate is PyTorch code, which chooses its own arithmetic on a device",
    Kind.NOTHING_TO_SIMULATE: "JAX computes none of the candidate's outputs",
    Kind.NO_RULE_TO_SIMULATE: "an operation has no rule: {place}",
    Kind.DEVICE_LACKS_FLOAT64: "{device} has no float64, which the candidate uses",
    Kind.DIFFERS_BY_BACKEND: "an operation gives results on {device} that a CPU cannot reproduce: {place}",
}

BEYOND_THE_INPUTS: Sentences = {
    Kind.PROVED: _proved,
    Kind.COUNTEREXAMPLE: lambda changes: (
        f"counterexample: {' and '.join(changes)}. The given inputs pass; these are in report.counterexample"
    ),
}

NOTES: Sentences = {
    Kind.CONSTANT_ARGUMENTS: _constant_arguments,
    Kind.NOT_PROVED: _not_proved,
    Kind.SEARCHED: _searched,
    Kind.ONE_SIDED: _one_sided,
    Kind.AXES_OF_ONE: lambda axes: (
        "an axis of size 1 hides a wrong grouping or broadcast, and only shapes= can grow it: "
        + _names([f"axis {axis} of {name}" for name, axis in axes])
    ),
    Kind.SIZE_NEVER_GREW: _size_never_grew,
    Kind.LONE_UPCAST: "only the {side} casts to float32, which shows only on inputs in half precision: "
    "{place}",
    Kind.REFERENCE_UNTRACEABLE: _untraceable,
    Kind.NO_WIDE_RUN: "the {side}'s operations cannot be run wider ({reason})",
    Kind.VALUES_ONLY: "values cannot be run wider, as a function can",
    Kind.PIN_WITHOUT_WIDE_RESULT: "the pin has no wide result, which `parity regen --force` would add",
    Kind.NOT_COMPUTED_BY_JAX: lambda names: f"JAX does not compute the candidate's {_names(names)}",
    Kind.KERNEL_REPLACED: lambda kernels: (
        f"the wide run takes the registered function for {_names(kernels)}, and not the kernel"
    ),
    Kind.STATISTICS_NOT_RETURNED: lambda names: (
        f"the PyTorch call updates {_names(names)} and does not return them, so they are not compared; "
        "have `call` return them, or use model.eval()"
    ),
    Kind.ALL_NAN: lambda name: (
        f"{name or 'value'} is expected to be all NaN, so none of its numbers is checked"
    ),
    Kind.BLANK_LEAVES: _blank,
    Kind.EQUAL_UNDER_ATOL: lambda names: _UNDER_ATOL.format(_names(names)),
    Kind.IGNORED_ATTRIBUTES: lambda names: (
        f"not compared, being no part of the tree, but different: {_names(names)}"
    ),
    Kind.ANY_DTYPE_WOULD_COMPARE: "to compare the numbers all the same, under the tolerance of the coarser "
    "dtype, give {option}",
    Kind.UNCOPIED_ARGUMENTS: lambda names: (
        f"neither copied nor compared after the call, being no pytree or array: {_names(names)}"
    ),
    Kind.MATCHES_BY_VALUE: lambda matches: _lines(
        "the matches", [f"{name} is in {' and in '.join(places)}" for name, places in matches]
    ),
    Kind.NO_MATCH_SOUGHT: lambda count: (
        f"no match was sought for {count_of(count, 'leaf', 'leaves')} with one value or no floats"
    ),
    Kind.MATCHED_AFTER_ROUNDING: "the values were matched after rounding to {dtype}",
    Kind.ONLY_PIN_OUTPUTS: "only the pin's outputs were compared, under the keys that np.savez would "
    "give them",
    Kind.JUDGED_BY_PIN: "outputs were judged by the tolerance of the second file, a pin",
    Kind.UNKNOWN_OPERATION: _unknown_operation,
    Kind.VANISHING_LEAF: "{name} is unchecked but for gross errors: it only moves by rounding noise",
    Kind.UNCHECKED_ELEMENTS: lambda name, count: (
        f"{name} has {count_of(count, 'element')} unchecked, under too much noise"
    ),
    Kind.MADE_ELSEWHERE: "the outputs were made elsewhere; the noise was measured on the JAX side",
    Kind.NOISE_NOT_STORED: "the reference did not give these outputs when they were pinned, so its noise was "
    "not stored; once it does, `parity regen NAME --force` stores it",
    Kind.NARROWED: "the reference's 64-bit outputs were narrowed, as JAX has x64 off",
    Kind.INPUTS_MOVED_BY_ROUNDING: "the inputs differ from the recorded by rounding, up to {size:.1e} of "
    "their norm",
    Kind.JUDGED_BY_LIVE_REFERENCE: "the candidate was held to what the reference gives on the present inputs",
    Kind.INPUTS_CHANGED_WITH_LIBRARIES: lambda names, changes, command: _lines(
        f"the generator now gives other values for {_names(names)}, so the stored ones were checked, and "
        f"{command} would pin the new. These have changed too",
        changes,
    ),
    Kind.GENERATOR_NOT_RUN: "the generator cannot run here ({reason}), so the pin was checked as stored, and "
    "an edit to the generator would go unseen",
    Kind.GENERATOR_MOVED: _generator_moved,
    Kind.LOOSER_ON_DEVICE: _looser,
    Kind.FLIPS_EXCUSED: lambda name, decisions: _lines(
        f"{name} passes but for values that rounding took across a boundary", decisions
    ),
    Kind.ROUNDED_CONSTANT: "only the {side} rounds a constant: it has {held:.6g} in {dtype} for {meant:.5g} "
    "({place})",
    Kind.CONSTANT_AS_PINNED: "only the pinned reference rounds a constant, so the candidate's {held:.6g} was "
    "read as {read:.6g} ({place})",
    Kind.ROUNDED_TABLE: "only the {side} stores an array rounded: {table}",
    Kind.MAGNIFIED_CONSTANT: "the candidate loses digits of a constant in float32, and the effect of that "
    "was allowed for: {place}",
    Kind.LOST_CONSTANTS: lambda sizes: (
        f"the pinned reference rounded constants that the candidate lacks "
        f"({', '.join(f'{size:.6g}' for size in sizes)}). Without its code they cannot be restored, so an "
        "error of a few tenths of a percent may be theirs"
    ),
    Kind.FORMULA_NOT_COMPARED: "the candidate cannot be run wider ({reason}), so lost precision cannot be "
    "told from a bug",
    Kind.PRECISION_NOT_SEARCHED: "the search for a lost precision= could not run the candidate ({reason})",
    Kind.NEARER_THE_TRUTH: _nearer_the_truth,
    Kind.ROUNDING_DOES_NOT_EXPLAIN: "in float64 the candidate's {name} moves by {moved:.2g} and is still "
    "{left:.2g} from the reference's (root mean square): its own rounding does not explain the gap",
    Kind.REFERENCE_CHANGED: _reference_changed,
    Kind.MACHINE: _machine,
    Kind.LOADER_AT_FAULT: "these inputs are not those that gave the pinned outputs, so look at the code that "
    "loads them. If their layout has changed on purpose, {command} says what to do",
    Kind.OWN_OUTPUTS: "these are the pin's own outputs, so no candidate could pass it",
    Kind.MUTATION_LOST_UNDER_JIT: "under jit a function changes a copy of a dict, list or dataclass, so its "
    "caller never sees the change. Return the changed container, or work on a copy of it",
    Kind.BUFFERS_WITHOUT_GRADIENT: lambda names: (
        f"PyTorch gives its buffers no gradient, so none is compared for {_names(names)}"
    ),
    Kind.PYTORCH_WITHOUT_GRADIENT: "no output of PyTorch's has a gradient; is it under torch.no_grad()?",
    Kind.NUMBER_LEAVES_PYTORCH: "PyTorch hands a number to Python at {place}, so what is computed from it "
    "there counts as exact; keep it as a tensor if the outputs depend on it",
    Kind.PYTORCH_OBJECT_IGNORED: "PyTorch's {name}, a {type}, is not compared",
    Kind.MAPPED_BACK: lambda names: (
        f"mapped back through convert, into the reference's layout: {_names(names)}"
    ),
    Kind.NOT_MAPPED_BACK: lambda names: (
        f"compared as the candidate gave them, and not mapped back through convert: {_names(names)}. A "
        "result is mapped back if it has the shape and the last keys of an argument that convert only moves. "
        "Return it under that argument's keys, or in the reference's layout"
    ),
    Kind.STORED_NOTE: "{text}",
}

ALL_SENTENCES: Sentences = {
    **OF_A_LEAF,
    **WEAKENINGS,
    **WARNINGS,
    **NOT_SIMULATED,
    **BEYOND_THE_INPUTS,
    **NOTES,
}
