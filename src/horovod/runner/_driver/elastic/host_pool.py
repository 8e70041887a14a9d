"""The hosts of an elastic job: which are listed, which are blacklisted, and which have an agent that is ready."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Callable, Collection, Iterator

from horovod._control import Credentials, EventLoop
from horovod._errors import ArgumentError
from horovod.runner._agent import AgentReady, PreflightResult
from horovod.runner._driver.elastic.discovery import HostPoller, ScriptPoller
from horovod.runner._driver.elastic.gateway import Gateway
from horovod.runner._driver.elastic.options import ElasticOptions
from horovod.runner._driver.job import Job, StartError
from horovod.runner._driver.preflight import Preflight
from horovod.runner._driver.worker_registry import WorkerRegistry
from horovod.runner._hosts import SSH_START_TIMEOUT_SECONDS, AgentConnection, AgentStream, HostInfo, remote_among

_REMINDER_SECONDS = 300.0

Slot = tuple[str, int]  # a host's name, and a local rank


_SHORTEST_SECONDS = 0.1  # A cooldown of zero could never grow by doubling.


class Blacklist:
    """A host's cooldown starts at the low end of the range, and doubles with each failure up to the high end."""

    def __init__(self, cooldown: tuple[float, float] | None) -> None:
        self._low, self._high = cooldown or (math.inf, math.inf)
        self._until: dict[str, float] = {}
        self._last: dict[str, float] = {}

    def add(self, host: str, now: float) -> float:
        """Return the seconds until the host is free. Failures during a cooldown count as one."""
        if not self.holds(host, now):
            self._last[host] = min(self._high, max(self._low, 2 * self._last.get(host, 0.0), _SHORTEST_SECONDS))
            self._until[host] = now + self._last[host]
        return self._until[host] - now

    def forget(self, host: str) -> None:
        self._until.pop(host, None)
        self._last.pop(host, None)

    def holds(self, host: str, now: float) -> bool:
        return now < self._until.get(host, -math.inf)


@dataclasses.dataclass
class PoolHost:
    host: AgentConnection
    credentials: Credentials
    facts: AgentReady | None = None
    preflight: Preflight | None = None
    # The host's own address on the route to the coordinator. It is empty until the host can take workers.
    address: str = ""


class HostPool:
    def __init__(
        self,
        job: Job,
        options: ElasticOptions,
        credentials: Credentials,
        registry: WorkerRegistry,
        loop: EventLoop,
        log: logging.Logger,
        on_change: Callable[[], None],
    ) -> None:
        self._job, self._options, self._credentials = job, options, credentials
        self._registry, self._loop, self._log, self._on_change = registry, loop, log, on_change
        self._timeout = job.start_timeout or SSH_START_TIMEOUT_SECONDS
        self._blacklist = Blacklist(options.cooldown)
        self._is_remote: dict[str, bool] = {}
        self._discovery: HostPoller | None = None
        self._gateway: Gateway | None = None
        # When we last warned that discovery fails, or None if its last run succeeded.
        self._warned_at: float | None = None
        self._has_list = False  # Whether discovery has succeeded once, even with an empty list.
        self.listed: dict[str, int] = {}
        self.entries: dict[str, PoolHost] = {}

    def open(self) -> None:
        options, later = self._options, self._loop.call_soon
        if options.arrivals:
            options.arrivals.open(self._credentials.job, lambda info, stream: later(lambda: self._admit(info, stream)))
        elif options.script:
            self._discovery = ScriptPoller(options.script, options.default_slots, self._timeout)
        elif options.finder:
            self._discovery = HostPoller(options.finder)
        else:
            self._found(options.hosts)
        if self._discovery:
            self._discovery.start(self._found, lambda text: later(lambda: self._on_discovery_problem(text)))

    def close(self) -> None:
        for service in (self._discovery, self._gateway):
            if service:
                service.close()

    def is_listed(self, slot: Slot) -> bool:
        return slot[1] < self.listed.get(slot[0], 0)

    def free_slots(self, taken: Collection[Slot]) -> Iterator[Slot]:
        blacklisted = self.blacklisted()
        for name, count in self.listed.items():
            if name not in blacklisted:
                yield from ((name, index) for index in range(count) if (name, index) not in taken)

    def blacklisted(self) -> set[str]:
        now = time.monotonic()
        return {name for name in self.listed if self._blacklist.holds(name, now)}

    def blacklist(self, name: str) -> str:
        """Give a host no new worker for a time, and return a sentence that says so."""
        if self._options.arrivals and name not in self.listed:
            return f"{name} has left"
        seconds = self._blacklist.add(name, time.monotonic())
        self._loop.call_soon(self._on_change)
        if seconds == math.inf:
            return f"{name} gets no new worker (see --blacklist-cooldown-range)"
        self._loop.call_later(seconds + 1e-3, self._on_change)
        return f"{name} gets no new worker for {round(seconds, 1):g} s"

    def prepare(self, name: str) -> bool:
        """Start an agent there if there is none, and return whether the host can take workers."""
        if name not in self.entries:
            is_remote = self._is_remote[name]
            try:
                info, stream = self._options.connector.connect(name, 0, None, is_remote, self._credentials.job)
            except (ArgumentError, OSError) as error:
                self._log.warning(f"cannot start on {name}: {error}\n{self.blacklist(name)}")
                return False
            credentials = self._credentials
            if is_remote:
                self._gateway = self._gateway or Gateway(credentials)
                credentials = self._gateway.credentials
            entry = self.entries[name] = PoolHost(self._registry.add_host(info, stream), credentials)
            if self._options.is_start_timed:
                self._loop.call_later(self._timeout, lambda: self._on_start_timeout(entry))
        return bool(self.entries[name].address)

    def handle_report(self, host: AgentConnection, report: AgentReady | PreflightResult) -> None:
        if not (entry := self._entry_of(host)):
            return
        try:
            if isinstance(report, AgentReady):
                entry.facts, entry.preflight = report, Preflight(self._job, entry.credentials, {host: report})
            elif entry.preflight:
                entry.preflight.handle_report(host, report)
        except StartError as error:
            self._abandon(entry, str(error))
            return
        if entry.preflight and entry.preflight.address:
            entry.credentials = entry.credentials._replace(host=entry.preflight.address)
            entry.address = entry.preflight.source_of(host)
            self._on_change()

    def lose(self, host: AgentConnection, reason: str) -> None:
        if entry := self._entry_of(host):
            self._abandon(entry, f"{'lost' if entry.address else 'cannot start on'} {host.name}: {reason}")

    def let_go(self, host: AgentConnection) -> None:
        """Take a host that came by itself off the list. It is released once its workers have left."""
        if self._entry_of(host) and self.listed.pop(host.name, None):
            self._log.warning(f"{host.name} is leaving the job")
            self._on_change()

    def release_unlisted(self) -> None:
        for name, entry in list(self.entries.items()):
            if (
                name not in self.listed
                and not self._registry.running_on(entry.host)
                # A host that came by itself has a launcher that is waiting to exit.
                and (self._options.arrivals or not self._shares_machine(entry))
            ):
                self._registry.release(self.entries.pop(name).host)

    def _shares_machine(self, entry: PoolHost) -> bool:
        """Return whether another agent may be on the same machine.

        An agent removes the job's shared memory files when it exits, and the other agent's workers may still be setting
        them up.
        """
        machines = [entry.facts.machine for entry in self.entries.values() if entry.facts]
        return entry.facts is None or machines.count(entry.facts.machine) > 1

    def _admit(self, info: HostInfo, stream: AgentStream) -> None:
        """List a host that came by itself. It starts afresh, whatever became of an earlier host of that name."""
        # Workers tell hosts apart by name, and a host can be back before its loss is noticed.
        names = itertools.chain([info.name], (f"{info.name}~{number}" for number in itertools.count(1)))
        name = next(name for name in names if name not in self.entries)
        self._blacklist.forget(name)
        self.entries[name] = PoolHost(self._registry.add_host(info._replace(name=name), stream), self._credentials)
        self.listed[name] = info.slots or 1
        self._on_change()

    def _entry_of(self, host: AgentConnection) -> PoolHost | None:
        entry = self.entries.get(host.name)
        return entry if entry and entry.host is host else None

    def _abandon(self, entry: PoolHost, text: str) -> None:
        name = entry.host.name
        self._registry.release(self.entries.pop(name).host)
        if self._options.arrivals:
            self.listed.pop(name, None)
            self._log.warning(f"{text}\n{self._options.arrivals.how_to_rejoin(name)}")
            self._loop.call_soon(self._on_change)
        else:
            self._log.warning(f"{text}\n{self.blacklist(name)}")

    def _on_start_timeout(self, entry: PoolHost) -> None:
        if self._entry_of(entry.host) and entry.facts is None:
            name = entry.host.name
            fix = f"check that `ssh {name} true` returns at once, or allow more time with --start-timeout"
            self._abandon(entry, f"cannot start on {name}: it did not answer in {self._timeout:g} s; {fix}")

    def _found(self, hosts: dict[str, int]) -> None:
        """Resolve new names on the discovery thread, so that a slow name server does not block the supervisor."""
        if new := [name for name in hosts if name not in self._is_remote]:
            remote = remote_among(new)
            self._is_remote.update({name: name in remote for name in new})
        self._loop.call_soon(lambda: self._update(hosts))

    def _update(self, hosts: dict[str, int]) -> None:
        if self._warned_at is not None:
            self._warned_at = None
            self._log.warning("the host discovery script works again")
        if hosts != self.listed or not self._has_list:
            self.listed, self._has_list = hosts, True
            self._on_change()

    def _on_discovery_problem(self, text: str) -> None:
        if not self._has_list:
            raise ArgumentError(text)
        if self._warned_at is None or time.monotonic() - self._warned_at > _REMINDER_SECONDS:
            self._warned_at = time.monotonic()
            self._log.warning(f"{text}\nthe last good list of hosts stands")
