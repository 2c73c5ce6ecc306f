"""Every test of this suite has a time limit, so that a hang is a failure."""

import signal
import time

import pytest


def seconds_left():
    return signal.getitimer(signal.ITIMER_REAL)[0]


def test_the_clock_is_running():
    assert seconds_left() > 0


def test_a_test_that_hangs_fails_when_the_clock_runs_out():
    handler, left = signal.getsignal(signal.SIGALRM), seconds_left()
    assert callable(handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    with pytest.raises(pytest.fail.Exception, match="Timeout"):
        time.sleep(30)
    signal.setitimer(signal.ITIMER_REAL, left)


@pytest.mark.slow
@pytest.mark.parity_devices(2)
def test_the_clock_is_running_in_a_child_with_its_own_devices():
    assert seconds_left() > 0
