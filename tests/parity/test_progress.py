"""Measuring has a time limit, shows its progress on a terminal, and stops at Ctrl-C."""

import _thread
import contextlib
import io
import os
import pty
import re
import signal
import threading

import jax.numpy as jnp
import pytest

from param_decomp import parity
from param_decomp.parity import progress
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import raises_finding

X = jnp.linspace(0.5, 2, 8)


@pytest.fixture
def no_time(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text("[tool.parity]\nmeasure_seconds = 1e-9")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("check", [parity.assert_parity, parity.locate, lambda f, _, x: parity.measure(f, x)])
def test_past_the_limit_a_check_says_what_was_slow_and_what_to_do(no_time, check):
    with raises_finding(
        Kind.OUT_OF_TIME, parity.Inconclusive, account=re.compile(r"(?s)stopped after 1e-09 s.* s tracing")
    ):
        check(jnp.exp, jnp.exp, X)


def test_fixed_tolerances_need_no_time(no_time):
    assert parity.assert_parity(jnp.exp, jnp.exp, X, rtol=1e-6)


def test_work_with_a_limit_of_its_own_does_not_count(no_time):
    with progress.time_check(), progress.stage("locating", is_limited=False), progress.stage("tracing"):
        progress.advance()


@contextlib.contextmanager
def endless_work():
    has_ended = threading.Event()
    try:
        yield has_ended.wait
    finally:
        has_ended.set()


def test_a_call_that_cannot_be_interrupted_is_left_at_the_limit(no_time):
    stopped = pytest.raises(progress.OutOfTime, match="s compiling")
    with endless_work() as work, stopped, progress.time_check(), progress.stage("compiling"):
        progress.run_interruptibly(work)


@pytest.fixture
def ctrl_c_interrupts():
    """A shell starts background jobs with SIGINT ignored, and this suite may be one."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def test_and_at_ctrl_c(ctrl_c_interrupts):
    with endless_work() as work, pytest.raises(KeyboardInterrupt), progress.time_check():
        progress.run_interruptibly(lambda: (_thread.interrupt_main(), work()))


def test_its_error_reaches_the_caller():
    with progress.time_check(), pytest.raises(ZeroDivisionError):
        progress.run_interruptibly(lambda: 1 / 0)


@pytest.mark.slow
def test_under_pytest_a_long_stage_is_shown_on_the_terminal_and_then_erased(monkeypatch):
    screen, terminal = pty.openpty()
    monkeypatch.setattr(os, "ctermid", lambda: os.ttyname(terminal))
    monkeypatch.setenv("TERM", "xterm")
    shown = b""
    with progress.time_check(), progress.stage("sampling the noise"):
        progress.advance(8, 32)
        while b"parity: sampling the noise 25% (" not in shown:
            shown += os.read(screen, 4096)
    while not shown.endswith(b"\x1b[K"):
        shown += os.read(screen, 4096)
    for end in (screen, terminal):
        os.close(end)
    assert b"\n" not in shown


def test_nothing_is_written_to_a_file(monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    with contextlib.redirect_stderr(io.StringIO()), progress._terminal() as terminal:
        assert terminal is None
