"""A child and its link: its descendants end with it, and its stack can be had."""

import os
import subprocess
import sys

import pytest

from param_decomp.parity.processes import child
from tests.parity.profiles.miniature import eventually, is_gone


def test_a_descendant_in_a_session_of_its_own_does_not_outlive_a_crash():
    program = (
        "import os, subprocess; from param_decomp.parity.processes.child import Link; link = Link()\n"
        "link.send('helper', pid=subprocess.Popen(['sleep', '3600'], start_new_session=True).pid)\n"
        "link.receive(); os._exit(1)"
    )
    with child.Child([sys.executable, "-c", program], os.environ) as crashing:
        helper = next(crashing.follow(120))["pid"]
        assert not list(crashing.follow(0))
        crashing.send("crash")
        assert eventually(lambda: crashing.status == 1) and not is_gone(helper)
    assert eventually(lambda: is_gone(helper))


@pytest.mark.slow
def test_a_stack_comes_through_stdin_where_no_signal_reaches_whatever_else_is_printed(monkeypatch):
    monkeypatch.setattr("psutil.Process.send_signal", lambda process, signal: None)
    program = (
        "import time; from param_decomp.parity.processes.child import Link\n"
        "Link().send('ready')\n"
        "exec(compile('while True: print(0, flush=True); time.sleep(0.2)', 'theirs.py', 'exec'))"
    )
    with child.Child([sys.executable, "-c", program], os.environ) as far:
        assert next(far.follow(120)) == {"kind": "ready"}
        assert 'File "theirs.py", line 1' in far.stack()


def test_a_child_whose_stdin_leads_nowhere_lives_on():
    program = "from param_decomp.parity.processes.child import Link; Link()._listen(); print('alive')"
    done = subprocess.run([sys.executable, "-c", program], stdin=subprocess.DEVNULL, capture_output=True)
    assert done.stderr == b"alive\n"
