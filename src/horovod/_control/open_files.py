"""Raising the soft limit on open files, whose usual value of 1,024 is too low for a large job."""

from __future__ import annotations

import contextlib
import os
import resource

_SPARE = 512  # These are left for the script, and for connections that have not yet been authenticated.


def allow_open_files(count: int) -> None:
    """Let this process hold `count` files and some spare ones, as far as its hard limit allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count + _SPARE:
        wanted = 2 * (count + _SPARE)
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with contextlib.suppress(ValueError, OSError):  # If the system refuses, the call that runs out reports it.
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


def allow_more_open_files(count: int) -> None:
    """Let this process open `count` files beyond those that it holds."""
    held = 0
    with contextlib.suppress(OSError):
        held = len(os.listdir("/dev/fd"))
    allow_open_files(held + count)
