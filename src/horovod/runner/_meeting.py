"""Hosts that come by themselves, with no ssh: what they agree on, and the door at which the leader admits them."""

from __future__ import annotations

import contextlib
import os
import re
import socket
from argparse import Namespace
from collections.abc import Callable
from typing import NamedTuple

from horovod._control import rpc
from horovod._control.coordinator import Coordinator
from horovod._errors import ArgumentError
from horovod._installation import roundel_version
from horovod.runner._host import Line, Seat, start_local_agent
from horovod.runner._network import local_end, wait_for_frames
from horovod.runner._text import read_text

PATIENCE_SECONDS = 600.0
_SHORTEST_SECRET = 16
_FRAME_BYTES = 1 << 18


class Meeting(NamedTuple):
    host: str
    port: int
    secret: str
    size: int
    num_hosts: int
    host_rank: int | None
    slots: int | None

    @classmethod
    def from_options(cls, options: Namespace) -> Meeting:
        address = re.fullmatch(r"(?:\[(.+)\]|([^:\s]+)):([0-9]{1,5})", options.coordinator)
        if not address or not 0 < int(address[3]) < 65536:
            raise ArgumentError(f"--coordinator {options.coordinator!r} needs HOST:PORT, as in node1:29400")
        size, count, rank = options.num_proc, options.num_hosts, options.host_rank
        if not count or count > size:
            raise ArgumentError(f"--coordinator needs --num-hosts, from 1 to -np {size}: how many hosts run this")
        if rank is not None and rank >= count:
            raise ArgumentError(f"--host-rank {rank} is too high for {count} hosts; count them from 0")
        file = options.secret_file
        secret = (read_text(file, "secret file") if file else os.environ.get("ROUNDEL_SECRET", "")).strip()
        if len(secret) < _SHORTEST_SECRET or not secret.isprintable():
            raise ArgumentError(
                f"--coordinator needs a secret of at least {_SHORTEST_SECRET} characters, the same on every host, "
                "in ROUNDEL_SECRET or --secret-file; `openssl rand -hex 32` makes one"
            )
        return cls(address[1] or address[2], int(address[3]), secret, size, count, rank, options.slots)

    def introduction(self) -> rpc.Message:
        terms = {"Roundel": roundel_version(), "-np": self.size, "--num-hosts": self.num_hosts}
        return {"name": socket.gethostname(), "rank": self.host_rank, "slots": self.slots, "terms": terms}


class LinkLine:
    """An agent's byte stream inside the frames of an authenticated link."""

    def __init__(self, link: rpc.Link) -> None:
        self._link = link

    def read(self, timeout: float | None) -> bytes:
        return b"".join(wait_for_frames(self._link, timeout))

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), _FRAME_BYTES):
            self._link.send_patiently(data[start : start + _FRAME_BYTES])

    def cut(self) -> None:
        with contextlib.suppress(OSError):
            self._link.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._link.close()


class Door:
    """The leader's hosts: its own, and those that call with the secret and the same terms."""

    patience = PATIENCE_SECONDS

    def __init__(self, meeting: Meeting, coordinator: Coordinator) -> None:
        self.count = meeting.num_hosts
        self._meeting, self._coordinator = meeting, coordinator
        self._own = meeting.introduction()
        self._seats = [Seat(self._own["name"], 0, meeting.slots, True)]

    def open(self, job_id: str, add: Callable[[Seat, Line], object]) -> None:
        def admit(link: rpc.Link, caller: rpc.Message) -> None:
            if refusal := self._refusal(caller):
                link.send({"refusal": refusal})
                link.close()
                return
            link.send({"job": job_id})
            self._seats.append(self._seat_for(caller, local_end(link.socket)))
            add(self._seats[-1], LinkLine(link))

        add(self._seats[0], start_local_agent(job_id))
        self._coordinator.welcome("join", admit)

    def explain_absence(self, present: list[Seat]) -> str:
        ranks = sorted(set(range(self.count)) - {seat.order for seat in present})
        which = f" (host rank {', '.join(map(str, ranks))})" if self._meeting.host_rank is not None else ""
        return f"{self.count - len(present)} more did not{which}; run the same command on each of {self.count} hosts"

    def _refusal(self, caller: rpc.Message) -> str:
        for term, value in self._own["terms"].items():
            if (theirs := caller["terms"].get(term)) != value:
                return f"it has {term} {value} and this host has {theirs}; use the same on every host"
        if len(self._seats) == self.count:
            return f"the job has its {self.count} hosts already; give another job another port"
        if taken := [seat.name for seat in self._seats if seat.order == caller["rank"]]:
            return f"{taken[0]} has --host-rank {caller['rank']} already; give each host its own"
        return ""

    def _seat_for(self, caller: rpc.Message, route: str) -> Seat:
        name, number = caller["name"], len(self._seats)
        if any(seat.name == name for seat in self._seats):  # workers tell hosts apart by name
            name = f"{name}~{number}"
        order = self.count + number if caller["rank"] is None else caller["rank"]
        return Seat(name, order, caller["slots"], False, routes=[route], has_secret=True)
