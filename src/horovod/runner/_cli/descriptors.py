"""The descriptors that horovodrun needs: its three standard streams, and room for more."""

from __future__ import annotations

import os
import resource
import sys

from horovod._control import allow_open_files
from horovod._errors import ArgumentError

_OWN_FILES = 32
RAISE_THE_LIMIT = "raise the limit with `ulimit -n`"


def replace_closed_streams() -> list[str]:
    """Put the null device in place of each closed standard stream, and return their names.

    Otherwise the next socket would take the stream's number, and get its output.
    """
    closed = []
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # It gets the lowest free number.
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r", closefd=False))
            closed.append(name)
    return closed


def reserve_descriptors(links: int) -> None:
    """Make room for the launcher's own files and this many connections. Raises ArgumentError if there is none."""
    needed = _OWN_FILES + links
    allow_open_files(needed)
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit != resource.RLIM_INFINITY and limit < needed:
        raise ArgumentError(f"this job needs at least {needed} open files, and may have {limit}; {RAISE_THE_LIMIT}")
