"""Three checks on a real checkpoint, SmolLM2-135M-Instruct. From the repository's root:

    python examples/smollm2.py

It downloads 270 MB once, and does not need PyTorch. With the `torch` extra, `--fixed` also runs
`transformers` and shows how many correct logits a fixed tolerance rejects.
"""

import dataclasses
import sys

import jax
import numpy as np

from fixtures import tiny, transformers_logits
from fixtures.forwards import four_forwards
from param_decomp import parity
from param_decomp.decomposition.checkpoint import load_target, tokenize
from param_decomp.decomposition.conversion import stack_components, stack_target, to_unstacked
from param_decomp.decomposition.sites import KINDS, random_components, site_name
from param_decomp.decomposition.stacked import Stacked, frozen_output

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
    try:
        transformers_logits.smollm2.check(jax.jit(with_wrong_epsilon))
    except parity.Mismatch as mismatch:
        print(mismatch.report)
    else:
        raise SystemExit("The wrong epsilon passed.")

    if "--fixed" in sys.argv[1:]:
        print("\n4. All of the correct logits against transformers, under the fixed tolerance", flush=True)
        print(under_the_fixed_tolerance())


if __name__ == "__main__":
    main()
