import threading

import pytest

from param_decomp.decomposition.training.renderer import Renderer

# Only a guard against hangs.
PATIENCE = 120


def broken(step, summary):
    raise OSError("the disk is full")


def test_closing_waits_for_everything_in_order_and_off_the_callers_thread():
    release, rendered = threading.Event(), []

    def render(step, summary):
        assert release.wait(PATIENCE)
        rendered.append((step, summary, threading.current_thread() is caller))

    caller = threading.current_thread()
    with Renderer(render, capacity=3) as renderer:
        for step in range(3):
            renderer.submit(step, f"summary {step}")
        assert rendered == []
        release.set()
    assert rendered == [(step, f"summary {step}", False) for step in range(3)]


def test_a_full_queue_makes_submit_wait_and_drops_nothing():
    release, rendered = threading.Event(), []
    with Renderer(lambda step, _: release.wait(PATIENCE) and rendered.append(step), capacity=2) as renderer:
        renderer.submit(1, None)
        renderer.submit(2, None)
        # However late this fires, a bounded queue cannot take a third before it does.
        threading.Timer(0.1, release.set).start()
        renderer.submit(3, None)
        assert rendered[:1] == [1]
    assert rendered == [1, 2, 3]


def test_an_error_reaches_the_next_submit_with_its_step():
    with Renderer(broken, capacity=1) as renderer:
        renderer.submit(7, None)
        with pytest.raises(OSError, match="the disk is full\nRaised while rendering step 7"):
            renderer.submit(8, None)


def test_an_error_in_the_last_summary_reaches_the_caller_on_closing():
    with pytest.raises(OSError, match="the disk is full"), Renderer(broken) as renderer:
        renderer.submit(1, None)


def test_the_loops_own_error_is_not_replaced_by_the_renderers():
    def loop():
        with Renderer(broken) as renderer:
            renderer.submit(1, None)
            raise KeyError("batch")

    with pytest.raises(KeyError, match="batch(?s:.*)renderer failed too.*disk is full"):
        loop()


def test_a_closed_renderer_and_an_empty_queue_are_refused():
    with Renderer(broken) as renderer:
        pass
    with pytest.raises(RuntimeError, match="after shutdown"):
        renderer.submit(1, None)
    with pytest.raises(ValueError, match="capacity must be at least 1"):
        Renderer(broken, capacity=0)
