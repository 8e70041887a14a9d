"""Finding the line of the user's code that a thread is running."""

from __future__ import annotations

import functools
import gc
import os
import sys
import sysconfig
from pathlib import Path
from types import FrameType
from typing import Any

from horovod._core.engine import Engine
from horovod._torch_private import BACKWARD_FUNCTION

_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_USER, _LIBRARY, _OURS = range(3)
_JOINING = {"_wait_for_tstate_lock", "join", "_shutdown"}
_IN_NATIVE_POOL = {BACKWARD_FUNCTION, "quick_execute"}  # autograd's threads or TensorFlow's may do the work


@functools.lru_cache(maxsize=1024)
def _owner(path: str) -> int:
    if path.startswith(_PACKAGE):
        return _OURS
    is_installed = "site-packages" in path or "dist-packages" in path or path.startswith((_STANDARD_LIBRARY, "<frozen"))
    return _LIBRARY if is_installed else _USER


def locate(*stacks: FrameType | None) -> str:
    """Return the innermost `file:line` of user code in the first stack that has any, or else a library's line."""
    fallback = ""
    for frame in stacks:
        while frame is not None:
            path = frame.f_code.co_filename
            if (owner := _owner(path)) == _USER:
                return f"{_shorten(path)}:{frame.f_lineno}"
            if owner == _LIBRARY and not fallback:
                fallback = f"{path}:{frame.f_lineno}"
            frame = frame.f_back
    return fallback


@functools.lru_cache(maxsize=256)
def _shorten(path: str) -> str:
    try:
        return path.removeprefix(os.getcwd() + os.sep)
    except OSError:
        return path


def is_delegating(frame: FrameType, is_native_thread_blocked: bool) -> bool:
    """Whether a thread only waits for other threads."""
    name = frame.f_code.co_name
    is_waiting = name in _JOINING or (is_native_thread_blocked and name in _IN_NATIVE_POOL)
    return is_waiting and _owner(frame.f_code.co_filename) == _LIBRARY


def is_native(frame: FrameType) -> bool:
    """Whether this stack runs on a thread that a native library started, and not on a Python thread."""
    while frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_name not in ("_bootstrap", "<module>", "_run_module_as_main")


def user_line() -> str:
    """The script's `file:line` that led to this call. On a GPU, autograd's thread acts for the training thread."""
    if is_native(frame := sys._getframe(1)):
        return locate(frame, current_frames().get(Engine.training_thread or 0))
    return locate(frame)


def current_frames() -> dict[int, Any]:
    """Before Python 3.12, a garbage collection inside this call can deadlock with a thread that starts or ends."""
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        gc.enable()
