"""`run_processes`: results, exceptions, crashes and hangs."""

import functools
import os
import signal
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from jax.experimental import multihost_utils

from param_decomp import parity
from param_decomp.parity.reports import ledger
from tests.parity.profiles.miniature import clock_that_leaps

PATIENT = 300


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


def gather(value, first=lambda: None):
    first()
    return multihost_utils.process_allgather(jnp.asarray(value))


def test_ranks_form_one_cluster_on_loopback_and_report_their_checks(capsys):
    scale = jnp.float32(10)

    def closure():
        rank = jax.process_index()
        total = jnp.sum(gather(scale * (rank + 1)))
        parity.assert_close(total, np.float32(30))
        print("hello from", rank)
        sockets = psutil.Process().net_connections()
        addresses = {s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == psutil.CONN_LISTEN}
        return rank, total, addresses, jax.config.jax_default_matmul_precision

    with ledger.open_ledger() as checks, jax.default_matmul_precision("bfloat16"):
        results = parity.run_processes(closure, 2, timeout=PATIENT)
    assert results == [(rank, 30, {"127.0.0.1"}, "bfloat16") for rank in (0, 1)]
    assert [(check.verdict, check.count) for check in checks.drain()] == [("pass", 2)]
    assert "[rank 1] hello from 1" in capsys.readouterr().out


def second_rank_mismatches():
    parity.assert_close(jax.process_index(), 0)
    gather(1.0)


def test_an_exception_comes_back_as_itself_while_the_other_rank_waits():
    with pytest.raises(parity.Mismatch) as caught:
        parity.run_processes(second_rank_mismatches, 2, timeout=PATIENT)
    [note] = caught.value.__notes__
    assert caught.value.report.verdict == "fail"
    assert note.startswith("Rank 1 of 2 raised") and "parity.assert_close(jax.process_index(), 0)" in note


def test_a_rank_that_exits_does_not_end_the_caller():
    with pytest.raises(ChildProcessError, match=r"(?s)Rank 0 of 1.*SystemExit: 0"):
        parity.run_processes(functools.partial(sys.exit, 0), 1, timeout=PATIENT)


@pytest.mark.slow
def test_a_crash_names_the_rank_and_its_stack():
    def crashes():
        gather(1.0)
        if jax.process_index() == 1:
            os.kill(os.getpid(), signal.SIGSEGV)
        gather(1.0)

    with pytest.raises(ChildProcessError, match=r"(?s)Rank 1 of 2 was killed by SIGSEGV.* in crashes"):
        parity.run_processes(crashes, 2, timeout=PATIENT)


@pytest.mark.slow
def test_a_missing_collective_ends_at_the_time_limit_with_every_stack(tmp_path, monkeypatch):
    def stuck():
        (tmp_path / str(jax.process_index())).touch()

    def deadlocks():
        gather(1.0)
        if jax.process_index() == 0:
            gather(1.0, first=stuck)
        stuck()
        threading.Event().wait()

    clock = clock_that_leaps(PATIENT, when=lambda: len(list(tmp_path.iterdir())) == 2)
    monkeypatch.setattr("param_decomp.parity.distributed.cluster.time", clock)
    with pytest.raises(TimeoutError) as caught:
        parity.run_processes(deadlocks, 2, timeout=PATIENT)
    first, second = str(caught.value).split("Rank 1 was running")
    assert "in gather" in first and "in deadlocks" in second and "in gather" not in second


@pytest.mark.slow
def test_what_cannot_be_pickled_still_comes_back_as_text():
    def raises():
        raise KeyError(threading.Lock())

    with pytest.raises(RuntimeError, match=r"(?s)Rank 0 of 1 raised.*KeyError: <unlocked"):
        parity.run_processes(raises, 1, timeout=PATIENT)
    with pytest.raises(TypeError, match="The result cannot be sent back"):
        parity.run_processes(lambda: threading.Lock(), 1, timeout=PATIENT)


@pytest.mark.slow
def test_a_function_of_a_script_runs_without_a_main_guard(tmp_path):
    script = "import jax\nfrom param_decomp import parity\ndef f(): return jax.process_count()\n"
    (tmp_path / "script.py").write_text(script + f"print(parity.run_processes(f, 1, timeout={PATIENT}))")
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True) == "[1]\n"


@pytest.mark.slow
def test_a_function_of_a_test_file_that_no_path_leads_to(pytester):
    source = f"""
        from param_decomp import parity
        def rank(): return 7
        def test_it(): assert parity.run_processes(rank, 1, timeout={PATIENT}) == [7]
    """
    pytester.makepyfile(**{"deep/er/test_hidden": source})
    pytester.run(sys.executable, "-Pm", "pytest", "--import-mode=importlib").assert_outcomes(passed=1)


@pytest.mark.parametrize(
    "fn, n, timeout, error, message",
    [
        (lambda: 0, 0, 1, ValueError, "1 or more, not 0"),
        (lambda: 0, 2, None, ValueError, "positive number of seconds"),
        (lambda rank: 0, 2, 1, TypeError, "take the rank from jax.process_index"),
        (lambda lock=threading.Lock(): lock, 2, 1, TypeError, "cannot be sent to another process"),  # noqa: B008
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(fn, n, timeout, error, message):
    with pytest.raises(error, match=message):
        parity.run_processes(fn, n, timeout=timeout)
