import contextlib
import math
import threading

import pytest

from horovod._control import EventLoop


@pytest.fixture
def loop():
    with contextlib.closing(EventLoop()) as loop:
        yield loop


def test_queued_callbacks_run_before_timers_and_infinite_timers_never_do(loop):
    ran = []
    loop.call_later(math.inf, lambda: ran.append("never"))
    loop.call_later(0, lambda: ran.append("cancelled")).cancel()
    loop.call_later(0, lambda: ran.append("timer"))
    loop.call_soon(lambda: ran.append("queued"))
    for _ in range(5):
        loop.run_once(0.01)
    assert ran == ["queued", "timer"]


def test_another_thread_gets_results_and_errors(loop):
    loop.start_thread("loop")
    assert loop.call_and_wait(lambda: threading.current_thread().name) == "loop"
    with pytest.raises(ZeroDivisionError):
        loop.call_and_wait(lambda: 1 / 0)
