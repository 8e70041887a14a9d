"""The options of an elastic job."""

from __future__ import annotations

import math
import os
from argparse import Namespace
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from horovod._counts import whole_count
from horovod._errors import ArgumentError
from horovod._settings import TIME_LIMIT, read_variable
from horovod.runner._hosts import AgentStream, HostInfo, SshConnector, fill_slots, listed_slots

_TIMEOUT_SECONDS = 600.0


class HostConnector(Protocol):
    """Starts an agent on a host, and returns the stream to it."""

    def connect(
        self, name: str, order: int, slots: int | None, is_remote: bool, job_id: str
    ) -> tuple[HostInfo, AgentStream]: ...


class HostArrivals(Protocol):
    """Hosts that connect by themselves."""

    def open(self, job_id: str, add: Callable[[HostInfo, AgentStream], object]) -> None:
        """Begin to admit hosts. `add` is called for each, now or later, from any thread."""

    def how_to_rejoin(self, name: str) -> str:
        """Say what brings a lost host back."""


class ElasticOptions(NamedTuple):
    min_workers: int
    max_workers: int | None
    script: str | None
    hosts: dict[str, int]  # the fixed list; empty with a script or a finder
    default_slots: int
    timeout: float
    reset_limit: int | None
    cooldown: tuple[float, float] | None  # None blacklists a failed host permanently.
    connector: HostConnector
    finder: Callable[[], dict[str, int]] | None = None  # lists the hosts, as a script would
    is_start_timed: bool = True  # False if the connector's stream times out by itself when a host does not answer.
    arrivals: HostArrivals | None = None  # With these, the list is of the hosts that are connected.

    @classmethod
    def from_options(
        cls, options: Namespace, python: str, finder: Callable[[], dict[str, int]] | None = None
    ) -> ElasticOptions:
        script = options.host_discovery_script and os.fspath(options.host_discovery_script)
        hosts = {} if script or finder or options.coordinator else listed_slots(options)
        if hosts:
            fill_slots(hosts, options.num_proc)  # This raises if the ranks can never fit.
        timeout = options.elastic_timeout
        if timeout is None:
            timeout = read_variable("HOROVOD_ELASTIC_TIMEOUT", TIME_LIMIT)
        if timeout is None:
            timeout = _TIMEOUT_SECONDS
        limit = None if options.reset_limit is None else whole_count(options.reset_limit, "reset_limit", least=0)
        least, cooldown = options.min_num_proc or options.num_proc, _cooldown(options.cooldown_range)
        connector = SshConnector.from_options(options, python)
        return cls(
            least, options.max_num_proc, script, hosts, options.slots or 1, timeout, limit, cooldown, connector, finder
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
