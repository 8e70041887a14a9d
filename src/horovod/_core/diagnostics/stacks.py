"""Finding the line of the user's code that a thread is running.

[Note: Reading another thread's stack]
Before Python 3.12, asking for a frame can start a garbage collection, and a finalizer can then let the frame's own
thread run and free it. So automatic collections are paused while the stacks are copied, and only the copies are kept.
A frame would also keep its local variables alive, gradients too.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType

import torch

from horovod._core.engine import Engine
from horovod._core.transport import CallSite
from horovod._torch_private import BACKWARD_FUNCTION

Stack = list[CallSite]  # the innermost call first

_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_USER, _LIBRARY, _OURS = range(3)
_JOINING = {"_wait_for_tstate_lock", "join", "_shutdown"}
_IN_NATIVE_POOL = {BACKWARD_FUNCTION, "quick_execute"}  # autograd's threads or TensorFlow's may do the work
_THREAD_STARTS = ("_bootstrap", "<module>", "_run_module_as_main")
_pausing = threading.RLock()


@functools.lru_cache(maxsize=1024)
def _origin(path: str) -> int:
    if path.startswith(_PACKAGE):
        return _OURS
    is_installed = "site-packages" in path or "dist-packages" in path or path.startswith((_STANDARD_LIBRARY, "<frozen"))
    return _LIBRARY if is_installed else _USER


def locate(*stacks: Stack | None) -> str:
    """Return the innermost `file:line` of user code in the first stack that has any, or else a library's line."""
    in_library = None
    for stack in stacks:
        for site in stack or ():
            origin = _origin(site[0].co_filename)
            if origin == _USER:
                return describe_site(site)
            if origin == _LIBRARY and in_library is None:
                in_library = site
    return describe_site(in_library) if in_library else ""


def describe_activity(stack: Stack | None) -> str:
    """Name the part of PyTorch that a thread is in, if it is one in which a job often hangs."""
    for code, _ in reversed(stack or ()):
        if code.co_filename == torch.utils.data.dataloader.__file__:
            return "waits for data"
        if code.co_filename == torch.distributed.distributed_c10d.__file__:
            return f"is in {code.co_name}()"
    return "is in backward()" if any(code.co_name == BACKWARD_FUNCTION for code, _ in stack or ()) else ""


def call_site(skipped: int) -> CallSite | None:
    """Find the innermost user code on this thread's stack, beyond the `skipped` nearest callers.

    It is quicker than user_line(), since it computes no line.
    """
    try:
        frame: FrameType | None = sys._getframe(1 + skipped)
    except ValueError:  # C++ has made the call, on a thread of its own.
        return None
    while frame is not None:
        code = frame.f_code
        if _origin(code.co_filename) == _USER:
            return code, frame.f_lasti
        frame = frame.f_back
    return None


def describe_site(site: CallSite) -> str:
    code, offset = site
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return f"{_shorten(code.co_filename)}:{line or code.co_firstlineno}"


@functools.lru_cache(maxsize=256)
def _shorten(path: str) -> str:
    try:
        return path.removeprefix(os.getcwd() + os.sep)
    except OSError:
        return path


def is_delegating(stack: Stack, is_native_thread_blocked: bool) -> bool:
    """Whether a thread only waits for other threads."""
    code = stack[0][0]
    is_waiting = code.co_name in _JOINING or (is_native_thread_blocked and code.co_name in _IN_NATIVE_POOL)
    return is_waiting and _origin(code.co_filename) == _LIBRARY


def is_native(stack: Stack) -> bool:
    """Whether this stack runs on a thread that a native library started, and not on a Python thread."""
    return stack[-1][0].co_name not in _THREAD_STARTS


def user_line() -> str:
    """The script's `file:line` that led to this call. On a GPU, autograd's thread acts for the training thread."""
    own = _copy_stack(sys._getframe())
    if is_native(own):
        return locate(own, *stacks_of([Engine.training_thread]).values())
    return locate(own)


def stacks_of(threads: Iterable[int | None]) -> dict[int, Stack]:
    """Copy the stacks of those threads that are running. See [Note: Reading another thread's stack]."""
    wanted = set(threads)
    with _pause_collections():
        return {thread: _copy_stack(frame) for thread, frame in sys._current_frames().items() if thread in wanted}


def _copy_stack(frame: FrameType | None) -> Stack:
    stack = []
    while frame is not None:
        stack.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return stack


@contextlib.contextmanager
def _pause_collections() -> Iterator[None]:
    """This sets the threshold to 0, since gc.disable() and gc.enable() could undo the script's own calls of them."""
    if sys.version_info >= (3, 12):
        yield
        return
    with _pausing:
        threshold = gc.get_threshold()[0]
        gc.set_threshold(0)
        try:
            yield
        finally:
            if gc.get_threshold()[0] == 0:  # Otherwise the script has just chosen another.
                gc.set_threshold(threshold)


# A child that was forked during a pause would never collect.
os.register_at_fork(before=_pausing.acquire, after_in_parent=_pausing.release, after_in_child=_pausing.release)
