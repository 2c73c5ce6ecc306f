"""Checks on a real checkpoint, SmolLM2-135M-Instruct. From the repository's root:

    python examples/smollm2.py

It downloads 270 MB once, and does not need PyTorch. With the `torch` extra, `--fixed` also runs
`transformers` and shows how many correct logits a fixed tolerance rejects. `--bfloat16` makes two other
checks, with the weights as they are stored.
"""

import dataclasses
import functools
import sys

import jax
import numpy as np

from fixtures import tiny, transformers_logits
from fixtures.forwards import four_forwards
from param_decomp import parity
from param_decomp.decomposition.checkpoint import load_target, tokenize
from param_decomp.decomposition.conversion import stack_components, stack_target, to_unstacked, unstack_target
from param_decomp.decomposition.sites import KINDS, random_components, site_name
from param_decomp.decomposition.stacked import Stacked, frozen_output
from param_decomp.decomposition.unstacked import Unstacked

SIZES = {site_name(layer, kind): 8 for layer in (14, 15) for kind in KINDS}


def unstacked_against_stacked():
    target = stack_target(load_target(transformers_logits.SMOLLM2))
    tokens = tokenize(transformers_logits.SMOLLM2, transformers_logits.TEXT)[:, :16]
    components = random_components(target.config, SIZES, jax.random.key(0))
    masks = tiny.draw_masks(np.random.default_rng(0), SIZES, tokens.shape, routed=list(SIZES)[::2])

    # Not jitted: thirty unrolled layers take longer to compile than to run one operation at a time.
    def unstacked(model, tokens, masks):
        return four_forwards(to_unstacked(model), tokens, masks)

    model = Stacked(target, stack_components(components))
    return parity.assert_parity(unstacked, jax.jit(four_forwards), model, tokens, masks)


def with_wrong_epsilon(target, tokens):
    config = dataclasses.replace(target.config, rms_norm_eps=1.1 * target.config.rms_norm_eps)
    return transformers_logits.sliced_logits(dataclasses.replace(target, config=config), tokens)


def in_bfloat16():
    source = transformers_logits.SMOLLM2
    target = stack_target(load_target(source, "bfloat16"))
    tokens = tokenize(source, transformers_logits.TEXT)[:, :16]

    def unstacked(target, tokens, epsilon=target.config.rms_norm_eps):
        target = dataclasses.replace(target, config=dataclasses.replace(target.config, rms_norm_eps=epsilon))
        return Unstacked(unstack_target(target), {}).clean_output(tokens)

    print("1. The unstacked model against the stacked one, in bfloat16", flush=True)
    print(parity.assert_parity(unstacked, jax.jit(frozen_output), target, tokens))

    print("\n2. The same with an epsilon of 1e-6 for 1e-5, which must fail", flush=True)
    wrong = functools.partial(unstacked, epsilon=1e-6)
    print(failure_of(lambda: parity.assert_parity(wrong, jax.jit(frozen_output), target, tokens)))


def failure_of(check):
    try:
        check()
    except parity.Mismatch as mismatch:
        return mismatch.report
    raise SystemExit("The wrong epsilon passed.")


def under_the_fixed_tolerance():
    source = transformers_logits.SMOLLM2
    tokens = tokenize(source, transformers_logits.TEXT)
    theirs = transformers_logits.transformers_logits(source, tokens)
    return parity.compare(jax.jit(frozen_output)(stack_target(load_target(source)), tokens), theirs)


def main():
    print("1. The unstacked model against the stacked one, on all four forwards", flush=True)
    print(unstacked_against_stacked())

    print("\n2. Our logits against those pinned from transformers", flush=True)
    print(transformers_logits.smollm2.check(jax.jit(transformers_logits.sliced_logits)))

    print("\n3. The same with the norm's epsilon 10% too large, which must fail", flush=True)
    print(failure_of(lambda: transformers_logits.smollm2.check(jax.jit(with_wrong_epsilon))))

    if "--fixed" in sys.argv[1:]:
        print("\n4. All of the correct logits against transformers, under the fixed tolerance", flush=True)
        print(under_the_fixed_tolerance())


if __name__ == "__main__":
    in_bfloat16() if "--bfloat16" in sys.argv[1:] else main()
