"""What an import may leave behind that a waiting process must not have. This also sees what compiled code has done."""

from __future__ import annotations

import contextlib
import os
import sys

_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/dxg", "/dev/accel")


def open_gpu_of(pid: int) -> str | None:
    """Return a GPU's device file that this process has open, if there is one."""
    return next((target for target in _open_files(pid).values() if target.startswith(_GPU_DEVICES)), None)


class Leftovers:
    def __init__(self) -> None:
        self._inherited = _open_files(os.getpid())

    def describe(self) -> str | None:
        """Say what has been left since this object was made, if anything."""
        if len(sys._current_frames()) > 1:
            return "has started a thread"
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            return "has started a process"
        for descriptor, target in _open_files(os.getpid()).items():
            if self._inherited.get(descriptor) == target:
                continue
            if target.startswith(("socket:", *_GPU_DEVICES)) or (os.path.isfile(target) and _is_writable(descriptor)):
                return f"keeps {target} open"
        return None


def _open_files(pid: int) -> dict[str, str]:
    targets = {}
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                targets[descriptor] = os.readlink(f"/proc/{pid}/fd/{descriptor}")
    return targets


def _is_writable(descriptor: str) -> bool:
    return bool(os.lstat(f"/proc/self/fd/{descriptor}").st_mode & 0o200)  # The link's mode shows how it was opened.
