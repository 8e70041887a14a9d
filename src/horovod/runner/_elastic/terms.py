"""The options of an elastic job."""

from __future__ import annotations

import math
import os
from argparse import Namespace
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from horovod._counts import whole_count
from horovod._errors import ArgumentError
from horovod.runner._host import Line, Seat
from horovod.runner._hostlist import fill
from horovod.runner._job import seconds_from_environment
from horovod.runner._listed_hosts import Access, listed_slots

_TIMEOUT_SECONDS = 600.0


class Reach(Protocol):
    """How to start an agent on a host."""

    def reach(self, name: str, order: int, slots: int | None, is_remote: bool, job_id: str) -> tuple[Seat, Line]: ...


class Terms(NamedTuple):
    least: int
    most: int | None
    script: str | None
    hosts: dict[str, int]  # the fixed list; empty with a script or a finder
    default_slots: int
    timeout: float
    reset_limit: int | None
    cooldown: tuple[float, float] | None  # None bars a failed host for good
    access: Reach
    finder: Callable[[], dict[str, int]] | None = None  # lists the hosts, as a script would
    is_start_timed: bool = True  # false where the line itself gives up on a host that does not answer

    @classmethod
    def from_options(cls, options: Namespace, python: str, finder: Callable[[], dict[str, int]] | None = None) -> Terms:
        script = options.host_discovery_script and os.fspath(options.host_discovery_script)
        hosts = {} if script or finder else listed_slots(options)
        if hosts:
            fill(hosts, options.num_proc)  # raises if they can never fit
        timeout = options.elastic_timeout
        if timeout is None:
            timeout = seconds_from_environment("HOROVOD_ELASTIC_TIMEOUT") or _TIMEOUT_SECONDS
        limit = None if options.reset_limit is None else whole_count(options.reset_limit, "reset_limit", least=0)
        least, cooldown = options.min_num_proc or options.num_proc, _cooldown(options.cooldown_range)
        access = Access.from_options(options, python)
        return cls(
            least, options.max_num_proc, script, hosts, options.slots or 1, timeout, limit, cooldown, access, finder
        )


def _cooldown(given: Any) -> tuple[float, float] | None:
    if given is None:
        return None
    try:
        low, high = map(float, given)
        if 0 <= low <= high < math.inf:
            return low, high
    except (TypeError, ValueError):
        pass
    raise ArgumentError(f"--blacklist-cooldown-range needs two numbers of seconds, the shorter first, not {given!r}")
