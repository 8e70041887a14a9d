"""The hosts of an elastic job: which are listed, which are barred, and which have an agent that is ready."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Collection, Iterator

from horovod._control import Credentials
from horovod._errors import ArgumentError
from horovod.runner._crew import Crew
from horovod.runner._elastic.blacklist import Blacklist
from horovod.runner._elastic.discovery import Discovery, Polling
from horovod.runner._elastic.gateway import Gateway
from horovod.runner._elastic.terms import Terms
from horovod.runner._host import Host
from horovod.runner._job import Job
from horovod.runner._listed_hosts import PATIENCE_SECONDS, remote_among
from horovod.runner._loop import Loop
from horovod.runner._protocol import Checked, Ready
from horovod.runner._survey import StartError, Survey

_REMINDER_SECONDS = 300.0

Slot = tuple[str, int]  # a host's name, and a local rank


@dataclasses.dataclass
class Station:
    """A host with an agent."""

    host: Host
    credentials: Credentials
    facts: Ready | None = None
    survey: Survey | None = None
    address: str = ""  # its own, on the way to the coordinator; empty until it can take workers


class Pool:
    def __init__(
        self,
        job: Job,
        terms: Terms,
        credentials: Credentials,
        crew: Crew,
        loop: Loop,
        say: Callable[[str], None],
        on_change: Callable[[], None],
    ) -> None:
        self._job, self._terms, self._credentials, self._crew, self._loop = job, terms, credentials, crew, loop
        self._say, self._on_change = say, on_change
        self._patience = job.start_timeout or PATIENCE_SECONDS
        self._blacklist = Blacklist(terms.cooldown)
        self._is_remote: dict[str, bool] = {}
        self._discovery: Polling | None = None
        self._gateway: Gateway | None = None
        self._warned_at: float | None = None  # of the discovery script, if its last run failed
        self._has_list = False  # though perhaps an empty one
        self.listed: dict[str, int] = {}
        self.stations: dict[str, Station] = {}

    def open(self) -> None:
        def on_problem(text: str) -> None:
            self._loop.soon(lambda: self._on_discovery_problem(text))

        if script := self._terms.script:
            self._discovery = Discovery(script, self._terms.default_slots, self._patience, self._found, on_problem)
        elif self._terms.finder:
            self._discovery = Polling(self._terms.finder, self._found, on_problem)
        else:
            self._found(self._terms.hosts)

    def close(self) -> None:
        for service in (self._discovery, self._gateway):
            if service:
                service.close()

    def is_listed(self, slot: Slot) -> bool:
        return slot[1] < self.listed.get(slot[0], 0)

    def vacancies(self, taken: Collection[Slot]) -> Iterator[Slot]:
        barred = self.barred()
        for name, count in self.listed.items():
            if name not in barred:
                yield from ((name, index) for index in range(count) if (name, index) not in taken)

    def barred(self) -> set[str]:
        now = time.monotonic()
        return {name for name in self.listed if self._blacklist.holds(name, now)}

    def bar(self, name: str) -> str:
        """Give a host no new worker for a time, and return a sentence that says so."""
        seconds = self._blacklist.add(name, time.monotonic())
        self._loop.soon(self._on_change)
        if seconds == math.inf:
            return f"{name} gets no new worker (see --blacklist-cooldown-range)"
        self._loop.after(seconds + 1e-3, self._on_change)
        return f"{name} gets no new worker for {round(seconds, 1):g} s"

    def prepare(self, name: str) -> bool:
        """Start an agent there if there is none, and return whether the host can take workers."""
        if name not in self.stations:
            is_remote = self._is_remote[name]
            try:
                seat, line = self._terms.access.reach(name, 0, None, is_remote, self._credentials.job)
            except (ArgumentError, OSError) as error:
                self._say(f"cannot start on {name}: {error}\n{self.bar(name)}")
                return False
            credentials = self._outer_credentials() if is_remote else self._credentials
            station = self.stations[name] = Station(self._crew.add_host(seat, line), credentials)
            if self._terms.is_start_timed:
                self._loop.after(self._patience, lambda: self._on_start_timeout(station))
        return bool(self.stations[name].address)

    def hear(self, host: Host, news: Ready | Checked) -> None:
        if not (station := self._station_of(host)):
            return
        try:
            if isinstance(news, Ready):
                station.facts, station.survey = news, Survey(self._job, station.credentials, {host: news})
            elif station.survey:
                station.survey.hear(host, news)
        except StartError as error:
            self._abandon(station, str(error))
            return
        if station.survey and station.survey.address:
            station.credentials = station.credentials._replace(host=station.survey.address)
            station.address = station.survey.source_of(host)
            self._on_change()

    def lose(self, host: Host, reason: str) -> None:
        if station := self._station_of(host):
            self._abandon(station, f"{'lost' if station.address else 'cannot start on'} {host.name}: {reason}")

    def release_unlisted(self) -> None:
        for name, station in list(self.stations.items()):
            if name not in self.listed and not self._crew.running_on(station.host) and not self._has_twin(station):
                self._crew.release(self.stations.pop(name).host)

    def _has_twin(self, station: Station) -> bool:
        """An agent that leaves sweeps its machine's shared memory, which another's workers may be setting up."""
        machines = [each.facts.machine for each in self.stations.values() if each.facts]
        return station.facts is None or machines.count(station.facts.machine) > 1

    def _outer_credentials(self) -> Credentials:
        self._gateway = self._gateway or Gateway(self._credentials)
        return self._gateway.credentials

    def _station_of(self, host: Host) -> Station | None:
        station = self.stations.get(host.name)
        return station if station and station.host is host else None

    def _abandon(self, station: Station, text: str) -> None:
        name = station.host.name
        self._crew.release(self.stations.pop(name).host)
        self._say(f"{text}\n{self.bar(name)}")

    def _on_start_timeout(self, station: Station) -> None:
        if self._station_of(station.host) and station.facts is None:
            name = station.host.name
            fix = f"check that `ssh {name} true` returns at once, or allow more time with --start-timeout"
            self._abandon(station, f"cannot start on {name}: it did not answer in {self._patience:g} s; {fix}")

    def _found(self, hosts: dict[str, int]) -> None:
        """On the discovery's thread, where a slow name server holds nothing up."""
        if new := [name for name in hosts if name not in self._is_remote]:
            remote = remote_among(new)
            self._is_remote.update({name: name in remote for name in new})
        self._loop.soon(lambda: self._update(hosts))

    def _update(self, hosts: dict[str, int]) -> None:
        if self._warned_at is not None:
            self._warned_at = None
            self._say("the host discovery script works again")
        if hosts != self.listed or not self._has_list:
            self.listed, self._has_list = hosts, True
            self._on_change()

    def _on_discovery_problem(self, text: str) -> None:
        if not self._has_list:
            raise ArgumentError(text)
        if self._warned_at is None or time.monotonic() - self._warned_at > _REMINDER_SECONDS:
            self._warned_at = time.monotonic()
            self._say(f"{text}\nthe last good list of hosts stands")
