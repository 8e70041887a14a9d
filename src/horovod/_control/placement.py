"""Where a worker stands in its job, and the variables through which a launcher tells it."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

SHARED_MEMORY_FOLDER = "/dev/shm"


class Placement(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    cross_rank: int = 0
    cross_size: int = 1

    def to_environment(self) -> dict[str, str]:
        return {f"HOROVOD_{field.upper()}": str(value) for field, value in self._asdict().items()}


def place(hosts: Sequence[Hashable]) -> list[Placement]:
    """Place every rank, given the host of each. A cross rank counts the hosts that have the same local rank."""
    local_sizes = Counter(hosts)
    cross_sizes = Counter(local_rank for size in local_sizes.values() for local_rank in range(size))
    seen_on_host: Counter[Hashable] = Counter()
    seen_at_level: Counter[int] = Counter()
    placements = []
    for rank, host in enumerate(hosts):
        level = seen_on_host[host]
        placements.append(
            Placement(rank, len(hosts), level, local_sizes[host], seen_at_level[level], cross_sizes[level])
        )
        seen_on_host[host] += 1
        seen_at_level[level] += 1
    return placements


class Ticket(NamedTuple):
    """What a worker needs to reach its job's coordinator."""

    host: str
    port: int
    secret: str
    job: str

    def to_environment(self) -> dict[str, str]:
        return {
            "ROUNDEL_COORDINATOR": f"{self.host}:{self.port}",
            "ROUNDEL_SECRET": self.secret,
            "ROUNDEL_JOB": self.job,
        }

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Ticket | None:
        if "ROUNDEL_COORDINATOR" not in environment:
            return None
        host, _, port = environment["ROUNDEL_COORDINATOR"].rpartition(":")
        return cls(host, int(port), environment["ROUNDEL_SECRET"], environment["ROUNDEL_JOB"])


def new_secret() -> str:
    return secrets.token_hex(32)


def new_job_id() -> str:
    return secrets.token_hex(6)


def shared_memory_prefix(job: str) -> str:
    """The start of every name that a job makes in /dev/shm. Semaphores appear there behind "sem."."""
    return f"roundel-{job}-"
