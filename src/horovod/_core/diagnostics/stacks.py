"""Where in the user's code a thread is."""

from __future__ import annotations

import functools
import os
import sysconfig
from pathlib import Path
from types import FrameType

_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_USER, _LIBRARY, _OURS = range(3)
_JOINING = {"_wait_for_tstate_lock", "join", "_shutdown"}
_IN_NATIVE_POOL = {"_engine_run_backward", "quick_execute"}  # autograd's threads or TensorFlow's may do the work


@functools.lru_cache(maxsize=1024)
def _owner(path: str) -> int:
    if path.startswith(_PACKAGE):
        return _OURS
    is_installed = "site-packages" in path or "dist-packages" in path or path.startswith((_STANDARD_LIBRARY, "<frozen"))
    return _LIBRARY if is_installed else _USER


def locate(*stacks: FrameType | None) -> str:
    """The innermost `file:line` of the user's in the first stack that has one, or else a library's."""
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
    """Whether a library's own thread, and no Python thread, runs this stack."""
    while frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_name not in ("_bootstrap", "<module>", "_run_module_as_main")
