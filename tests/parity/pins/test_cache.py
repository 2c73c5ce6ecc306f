"""A warm check skips the generator and the decoding, and is never the less right for it."""

import os
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp import parity

X = np.linspace(0.5, 2, 6, dtype="float32")
SIZE = 6
double = lambda x: x * 2
exact = {"rtol": 0, "atol": 0}


def test_a_warm_check_runs_no_generator_and_decodes_nothing(bench, monkeypatch):
    calls = []
    pin = bench.write(lambda: calls.append(1) or parity.Case(double, X, **exact))
    pin.check(double)
    calls.clear()
    monkeypatch.setattr(zipfile, "ZipFile", None)
    assert pin.check(double).ok
    assert not calls


def test_a_change_to_the_file_is_seen_even_with_its_size_and_time_kept(bench):
    pin = bench.write(lambda: parity.Case(double, X, **exact))
    pin.check(double)
    before, content = bench.file.stat(), bytearray(bench.file.read_bytes())
    content[len(content) // 2] ^= 1
    bench.file.write_bytes(content)
    os.utime(bench.file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(parity.PinError):
        pin.check(double)


def test_a_candidate_that_mutates_or_donates_its_arguments_spoils_no_later_check(bench):
    pin = bench.write(lambda: parity.Case(jnp.add, X, jnp.asarray(X), **exact))

    def careless(x, y):
        x += 1
        return jax.jit(lambda y: y + 1, donate_argnums=0)(y)

    with pytest.raises(parity.Mismatch):
        pin.check(careless)
    assert pin.check(jnp.add).ok


@pytest.mark.parametrize("store_inputs", [True, False])
def test_the_generators_own_arrays_may_be_deleted_between_checks(bench, store_inputs):
    shared = jnp.asarray(X) + 0
    pin = bench.write(lambda: parity.Case(double, shared, store_inputs=store_inputs, **exact))
    pin.check(double)
    shared.delete()
    assert pin.check(double).ok


def test_an_argument_with_hidden_state_is_made_anew_for_each_check(bench):
    class Counter:
        count = 0

    def counting(x, counter):
        counter.count += 1
        return x * counter.count

    bench.write(lambda: parity.Case(lambda x, _: x, X, Counter(), **exact))
    pin = bench.define(lambda: parity.Case(counting, X, Counter(), **exact))
    assert pin.check(counting).ok and pin.check(counting).ok


def test_patching_a_variable_that_the_generator_reads_is_seen(bench):
    pin = bench.write(lambda: parity.Case(double, X[:SIZE], **exact))
    pin.check(double)
    bench.namespace["SIZE"] = 3
    with pytest.raises(parity.PinError, match=r"now float32\[3\]"):
        pin.check(double)


def test_a_pin_that_is_over_the_budget_of_memory_is_kept_only_while_it_is_the_latest(bench):
    calls = []
    # A pin's size counts the inputs that it only summarises, and these take no memory.
    huge = np.broadcast_to(np.int8(1), 1 << 26)
    first = lambda x: np.asarray(x)[:1]
    case = lambda n: calls.append(n) or parity.Case(first, huge[:n], store_inputs=False, **exact)
    pin = bench.write(case, n=[1, huge.size])
    calls.clear()
    for n in (huge.size, huge.size, 1, 1, huge.size):
        pin.check(first, n=n)
    assert calls == [huge.size, 1, huge.size]
