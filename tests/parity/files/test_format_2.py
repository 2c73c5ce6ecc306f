"""`format_2.npz` was written once, from `case()`, and must open in every later release."""

import functools
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from param_decomp import parity
from param_decomp.parity.files.description import describe_pin
from param_decomp.parity.files.pin_format import FORMAT, decode, encode, read_pin
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import raises_finding

STORED = Path(__file__).with_name("format_2.npz")
TABLE = np.cos(np.arange(8)).astype(jnp.bfloat16)


def reference(x, eps=1e-5, scaled=lambda h: h * 0.1):
    power = jnp.square(x.astype("float32")).mean(-1, keepdims=True) + eps
    return scaled(x * TABLE / jnp.sqrt(power).astype(x.dtype))


def case():
    return parity.Case(
        reference, jnp.asarray(np.sin(np.arange(32)).reshape(4, 8), "bfloat16"), where=np.arange(4) < 3
    )


def test_it_opens_whole():
    record = read_pin(STORED)
    assert record.format == 2 and (again := decode(encode(record))).format == FORMAT
    assert describe_pin(again).splitlines()[1:] == describe_pin(record).splitlines()[1:]
    assert (0.10009765625, "bfloat16") in record.wide.constants and record.wide.tables.size == 8


def test_its_masks_constants_and_wide_result_still_judge():
    pin = parity.frozen(STORED)
    report = pin.check(functools.partial(reference, scaled=lambda h: (h / 10).at[3].set(np.nan)))
    assert report.ok and not report.weakened
    with raises_finding(Kind.ANOTHER_FORMULA):
        pin.check(functools.partial(reference, eps=2e-5))
