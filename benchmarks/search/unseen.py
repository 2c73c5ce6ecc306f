"""More faults that ordinary inputs hide, written without sight of the search for them (model-labelled)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .hidden import Hidden


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), jnp.float32)


def integers(low, high, *shape):
    return jnp.asarray(np.random.default_rng(2).integers(low, high, shape), jnp.int32)


def shifted_mask(logits, ids, mask, bug=False):
    """Hidden by a full mask."""
    picked = jnp.take_along_axis(jax.nn.log_softmax(logits[:, :-1]), ids[:, 1:, None], -1)[..., 0]
    return -(picked * (mask[:, :-1] if bug else mask[:, 1:])).sum(-1)


def shifted_mask_reference(logits, ids, mask):
    targets = jax.nn.one_hot(jnp.where(mask, ids, -1)[:, 1:], logits.shape[-1])
    return -jnp.einsum("btv,btv->b", targets, jax.nn.log_softmax(logits)[:, :-1])


def reset_gate(x, state, weight, bias, bug=False):
    """Hidden by a bias of zero."""
    gate_input, candidate_input = jnp.split(x, 2, -1)
    gate_state, candidate_state = jnp.split(state @ weight, 2, -1)
    gate_bias, candidate_bias = jnp.split(bias, 2)
    reset = jax.nn.sigmoid(gate_input + (gate_state + gate_bias))
    if bug:
        return jnp.tanh(candidate_input + reset * candidate_state + candidate_bias)
    return jnp.tanh(candidate_input + reset * (candidate_state + candidate_bias))


def reset_gate_reference(x, state, weight, bias):
    recurrent = state @ weight + bias
    return jnp.tanh(x[:, 4:] + jax.nn.sigmoid(x[:, :4] + recurrent[:, :4]) * recurrent[:, 4:])


def rotary_gain(x, gain, bug=False):
    """Hidden by gains of one."""
    angles = jnp.outer(jnp.arange(len(x)), jnp.array([1.0, 0.1, 1.0, 0.1]))
    scaled = x if bug else x * gain
    turned = jnp.concatenate([-scaled[:, 2:], scaled[:, :2]], -1)
    rotated = scaled * jnp.cos(angles) + turned * jnp.sin(angles)
    return rotated * gain if bug else rotated


def rotary_gain_reference(x, gain):
    first, second = jnp.split(gain * x, 2, -1)
    angles = jnp.arange(len(x))[:, None] * jnp.array([1.0, 0.1])
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.hstack([first * cos - second * sin, second * cos + first * sin])


def merged_heads(weights, values, bug=False):
    """Hidden by a single head."""
    mixed = jnp.einsum("hqk,hkd->hqd" if bug else "hqk,hkd->qhd", weights, values)
    return mixed.reshape(weights.shape[1], -1)


def correction_power(moment, g, step, bug=False):
    """Hidden by step 0."""
    count = jnp.maximum(step, 0) + 1.0
    correction = (1 - 0.9) ** count if bug else 1 - 0.9**count
    return (moment + 0.1 * (g - moment)) / correction


def correction_power_reference(moment, g, step):
    return (0.9 * moment + 0.1 * g) / -jnp.expm1(np.log(0.9) * (step.clip(0) + 1.0))


def pessimistic_ratio(new, old, advantages, bug=False):
    """Hidden by a policy that has hardly moved."""
    ratio = jnp.exp(new - old)
    if bug:
        return -advantages * jnp.clip(ratio, 0.8, 1.2)
    return -advantages * jnp.where(advantages >= 0, jnp.minimum(ratio, 1.2), jnp.maximum(ratio, 0.8))


def pessimistic_ratio_reference(new, old, advantages):
    ratio = jnp.exp(new - old)
    return -jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)


def nearby_policies():
    old = -0.5 - jnp.abs(normal(12))
    return old + 0.02 * normal(12, seed=1), old, normal(12, seed=2)


def tied_ranks(scores, bug=False):
    """Hidden by scores without ties."""
    if bug:
        return jnp.argsort(jnp.argsort(scores)) + 1.0
    ordered = jnp.sort(scores)
    return (jnp.searchsorted(ordered, scores, "left") + jnp.searchsorted(ordered, scores, "right") + 1) / 2


def tied_ranks_reference(scores):
    return (scores[:, None] > scores).sum(1) + ((scores[:, None] == scores).sum(1) + 1) / 2


def repetition_penalty(logits, seen, penalty, bug=False):
    """Hidden by the default penalty of one."""
    factor = 1 / penalty if bug else jnp.where(logits < 0, penalty, 1 / penalty)
    return logits * jnp.where(seen, factor, 1)


def repetition_penalty_reference(logits, seen, penalty):
    return jnp.where(seen, jax.nn.relu(logits) / penalty - jax.nn.relu(-logits) * penalty, logits)


def adapter_scale(x, weight, down, up, bug=False):
    """Hidden by an adapter that starts at zero."""
    return x @ (weight + 8 / (down.shape[0] if bug else down.shape[1]) * down @ up)


def expert_capacity(x, experts, bug=False):
    """Hidden by routing that overfills no expert."""
    order = jnp.arange(len(x))
    slots = ((experts[:, None] == experts) & (order[:, None] > order)).sum(1)
    return jnp.zeros((4, 6, x.shape[1])).at[experts, slots].add(x, mode="clip" if bug else "drop")


def expert_capacity_reference(x, experts):
    chosen = jax.nn.one_hot(experts, 4, dtype=jnp.int32)
    slots = jax.nn.one_hot(chosen.cumsum(0) * chosen - 1, 6)
    return jnp.einsum("tec,td->ecd", slots, x)


def relative_distance(scores, table, bug=False):
    """Hidden by a sequence shorter than the largest distance in the table."""
    rows, columns = jnp.indices(scores.shape)
    if bug:
        return scores + table[jnp.minimum(columns - rows + 24, 48)]
    return scores + table[jnp.clip(columns - rows + 24, 0, 48)]


def relative_distance_reference(scores, table):
    positions = jnp.arange(len(scores))
    return scores + jax.nn.one_hot(24 + (positions - positions[:, None]).clip(-24, 24), 49) @ table


def first_stop(logp, ids, bug=False):
    """Hidden by at most one stop token in each sequence."""
    stops = ids == 2
    end = jnp.where(stops, jnp.arange(ids.shape[1]), -1).max(-1) if bug else stops.argmax(-1)
    end = jnp.where(stops.any(-1), end, ids.shape[1])
    return logp.sum(-1, where=jnp.arange(ids.shape[1]) <= end[:, None])


def first_stop_reference(logp, ids):
    stops = (ids == 2).astype(jnp.int32)
    return (logp * (stops.cumsum(-1) == stops)).sum(-1)


def stopped_ids():
    return integers(3, 20, 3, 8).at[jnp.arange(3), jnp.array([7, 4, 5])].set(2)


def disjoint_boxes(first, second, bug=False):
    """Hidden by boxes that overlap."""
    sides = jnp.minimum(first[:, 2:], second[:, 2:]) - jnp.maximum(first[:, :2], second[:, :2])
    return jax.nn.relu(sides.prod(-1)) if bug else jax.nn.relu(sides).prod(-1)


def disjoint_boxes_reference(first, second):
    left, top, _, _ = jnp.maximum(first, second).T
    _, _, right, bottom = jnp.minimum(first, second).T
    return jnp.where((right > left) & (bottom > top), (right - left) * (bottom - top), 0)


def nearby_boxes():
    corner = normal(5, 2)
    boxes = jnp.hstack([corner, corner + 1 + jnp.abs(normal(5, 2, seed=1))])
    return boxes, boxes + 0.1 * normal(5, 4)


def narrow_positions(positions, bug=False):
    """Hidden by positions up to 256."""
    times = positions.astype(jnp.bfloat16 if bug else jnp.float32)
    angles = jnp.outer(times.astype(jnp.float32), jnp.array([1, 1 / 8, 1 / 64]))
    return jnp.hstack([jnp.sin(angles), jnp.cos(angles)])


def narrow_positions_reference(positions):
    angles = positions[:, None] / jnp.array([1.0, 8.0, 64.0])
    return jnp.concatenate([wave(angles) for wave in (jnp.sin, jnp.cos)], -1)


def zero_probability(teacher, logits, bug=False):
    """Hidden by a teacher that gives each class some probability."""
    logs = jnp.log(teacher if bug else jnp.where(teacher == 0, 1, teacher))
    return (teacher * (logs - jax.nn.log_softmax(logits))).sum(-1)


def zero_probability_reference(teacher, logits):
    return -jax.scipy.special.entr(teacher).sum(-1) - (teacher * jax.nn.log_softmax(logits)).sum(-1)


def initial_state(x, decay, state, bug=False):
    """Hidden by an initial state of zero."""

    def combine(earlier, later):
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    kept, totals = lax.associative_scan(combine, (decay, x))
    return totals + state * (kept / decay[0] if bug else kept)


def initial_state_reference(x, decay, state):
    def step(before, each):
        after = each[1] * before + each[0]
        return after, after

    return lax.scan(step, state, (x, decay))[1]


def strided_padding(x, kernel, bug=False):
    """Hidden by an even length."""
    outputs = (len(x) + 1) // 2
    before = 0 if bug else len(x) % 2
    padded = jnp.pad(x, (before, 2 * outputs + 1 - len(x) - before))
    return padded[2 * jnp.arange(outputs)[:, None] + jnp.arange(3)] @ kernel


def strided_padding_reference(x, kernel):
    return lax.conv(x[None, None], kernel[None, None], (2,), "SAME")[0, 0]


def wrapped_angle(predicted, target, bug=False):
    """Hidden by angles that lie close together."""
    shifted = predicted - target + jnp.pi
    return jnp.abs((jnp.fmod if bug else jnp.mod)(shifted, 2 * jnp.pi) - jnp.pi)


def wrapped_angle_reference(predicted, target):
    return jnp.abs(jnp.arctan2(jnp.sin(predicted - target), jnp.cos(predicted - target)))


def capped_logits(x, weight, bug=False):
    """Hidden by small logits."""
    logits = x @ weight
    grown = jnp.expm1((logits if bug else jnp.minimum(logits, 600)) / 15)
    return 30 * (grown / (grown + 2))


def absent_class(predicted, labels, bug=False):
    """Hidden by a batch that holds each class."""
    counts = jnp.bincount(labels, length=4)
    hits = jnp.bincount(labels, (predicted == labels).astype(jnp.float32), length=4)
    return (hits / jnp.maximum(counts, 1)).sum() / (4 if bug else (counts > 0).sum())


def absent_class_reference(predicted, labels):
    confusion = jax.nn.one_hot(labels, 4).T @ jax.nn.one_hot(predicted, 4)
    totals = confusion.sum(1)
    return (confusion.diagonal() / totals.clip(1)).mean(where=totals > 0)


HIDDEN = {
    case.rewrite.__name__: case
    for case in (
        Hidden(
            shifted_mask_reference,
            shifted_mask,
            lambda: (normal(2, 6, 10), integers(0, 10, 2, 6), jnp.ones((2, 6), bool)),
        ),
        Hidden(
            reset_gate_reference, reset_gate, lambda: (normal(3, 8), normal(3, 4), normal(4, 8), jnp.zeros(8))
        ),
        Hidden(rotary_gain_reference, rotary_gain, lambda: (normal(6, 4), jnp.ones(4))),
        Hidden(
            lambda weights, values: jnp.concatenate(list(weights @ values), -1),
            merged_heads,
            lambda: (jax.nn.softmax(normal(1, 5, 5)), normal(1, 5, 4)),
            {"shapes": ("h, _, _", "h, _, _")},
        ),
        Hidden(correction_power_reference, correction_power, lambda: (jnp.zeros(8), normal(8), jnp.int32(0))),
        Hidden(pessimistic_ratio_reference, pessimistic_ratio, nearby_policies),
        Hidden(tied_ranks_reference, tied_ranks, lambda: (normal(10),)),
        Hidden(
            repetition_penalty_reference,
            repetition_penalty,
            lambda: (normal(3, 10), normal(3, 10, seed=1) > 0.5, 1.0),
        ),
        Hidden(
            lambda x, weight, down, up: x @ weight + (x @ down) @ up * (8 / len(up)),
            adapter_scale,
            lambda: (normal(4, 6), normal(6, 5), normal(6, 2), jnp.zeros((2, 5))),
        ),
        Hidden(expert_capacity_reference, expert_capacity, lambda: (normal(12, 3), jnp.arange(12) % 4)),
        Hidden(
            relative_distance_reference,
            relative_distance,
            lambda: (normal(8, 8), normal(49)),
            {"shapes": ("t, t", None)},
        ),
        Hidden(first_stop_reference, first_stop, lambda: (-jnp.abs(normal(3, 8)), stopped_ids())),
        Hidden(disjoint_boxes_reference, disjoint_boxes, nearby_boxes),
        Hidden(narrow_positions_reference, narrow_positions, lambda: (jnp.arange(12),)),
        Hidden(
            zero_probability_reference,
            zero_probability,
            lambda: (jax.nn.softmax(normal(4, 6)), normal(4, 6, seed=1)),
        ),
        Hidden(
            initial_state_reference,
            initial_state,
            lambda: (normal(7, 3), jax.nn.sigmoid(normal(7, 3, seed=1)), jnp.zeros(3)),
        ),
        Hidden(
            strided_padding_reference,
            strided_padding,
            lambda: (normal(16), normal(3)),
            {"shapes": ("t", None)},
        ),
        Hidden(
            wrapped_angle_reference,
            wrapped_angle,
            lambda: (normal(10) + 0.3 * normal(10, seed=1), normal(10)),
        ),
        Hidden(
            lambda x, weight: 30 * jnp.tanh(x @ weight / 30),
            capped_logits,
            lambda: (normal(4, 8), normal(8, 10)),
        ),
        Hidden(absent_class_reference, absent_class, lambda: (integers(0, 4, 16), jnp.arange(16) % 4)),
    )
}
