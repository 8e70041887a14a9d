"""A worker's ranks and credentials, and the environment variables through which a launcher passes them."""

from __future__ import annotations

import itertools
import os
import secrets
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from horovod import _variables

SHARED_MEMORY_FOLDER = "/dev/shm"
# A worker's number, which stays the same when its rank changes. It is set in elastic jobs only.
ELASTIC_WORKER = "ROUNDEL_ELASTIC_WORKER"


class Placement(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    cross_rank: int = 0
    cross_size: int = 1

    def to_environment(self) -> dict[str, str]:
        return {f"HOROVOD_{field.upper()}": str(value) for field, value in self._asdict().items()}

    def to_torchrun_environment(self) -> dict[str, str]:
        """Return torchrun's variables. Libraries such as Lightning read them, some at import time."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_size),
        }

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Placement:
        return cls(*(int(environment[f"HOROVOD_{field.upper()}"]) for field in cls._fields))


def place(hosts: Sequence[Hashable], local_ranks: Sequence[int] = ()) -> list[Placement]:
    """Place every rank, given the host of each. A cross rank counts the hosts that have the same local rank."""
    local_ranks = local_ranks or _number_within_label(hosts)
    local_sizes, cross_sizes = Counter(hosts), Counter(local_ranks)
    return [
        Placement(rank, len(hosts), local_rank, local_sizes[host], cross_rank, cross_sizes[local_rank])
        for rank, (host, local_rank, cross_rank) in enumerate(
            zip(hosts, local_ranks, _number_within_label(local_ranks), strict=True)
        )
    ]


def _number_within_label(labels: Sequence[Hashable]) -> list[int]:
    """Number the items from 0, separately for each label."""
    counters: defaultdict[Hashable, Iterator[int]] = defaultdict(itertools.count)
    return [next(counters[label]) for label in labels]


class Credentials(NamedTuple):
    """What a worker needs to reach its job's coordinator."""

    host: str
    port: int
    secret: str
    job: str

    def to_environment(self) -> dict[str, str]:
        return {
            _variables.COORDINATOR: f"{self.host}:{self.port}",
            _variables.SECRET: self.secret,
            _variables.JOB: self.job,
        }

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Credentials | None:
        if _variables.COORDINATOR not in environment:
            return None
        host, _, port = environment[_variables.COORDINATOR].rpartition(":")
        return cls(host, int(port), environment[_variables.SECRET], environment[_variables.JOB])


def new_secret() -> str:
    return secrets.token_hex(32)


def new_job_id() -> str:
    return secrets.token_hex(6)


def shared_memory_prefix(job: str) -> str:
    """Return the prefix of every name that a job creates in /dev/shm. Semaphores appear there with "sem." before it."""
    return f"roundel-{job}-"


def own_worker_number() -> int:
    """The number by which Roundel's launcher knows this worker."""
    return int(os.environ.get(ELASTIC_WORKER) or os.environ[_variables.RANK])
