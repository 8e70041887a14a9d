"""A host's resources: its name, a free port, and the shared memory that a job may leave behind."""

from __future__ import annotations

import contextlib
import glob
import os
import socket
from pathlib import Path

from horovod._control import SHARED_MEMORY_FOLDER, shared_memory_prefix


def machine_name() -> str:
    """Identify the machine, so that agents can share its cores. The boot id tells clones with one host name apart."""
    try:
        return f"{socket.gethostname()} {Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"
    except OSError:
        return socket.gethostname()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def sweep_shared_memory(job: str) -> None:
    """Remove the files and semaphores that a job's workers had no chance to unlink."""
    prefix = shared_memory_prefix(job)
    for pattern in (f"{prefix}*", f"sem.{prefix}*"):
        for path in glob.glob(pattern, root_dir=SHARED_MEMORY_FOLDER):
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(SHARED_MEMORY_FOLDER, path))
