"""What a worker's heartbeat says about it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

HEARTBEAT_SECONDS = 0.5
NEXT_GENERATION = "next generation"  # the key of the wait between two generations of an elastic job
CONNECTING = "connecting"  # the key of the wait while the ranks of an elastic job connect a process set
EVERY_KEY = "*"  # stands for the pending requests of a rank that has too many to list
OWN_GPU = "own GPU"  # the key of a wait for kernels that this rank itself queued before a collective
SHARED_MEMORY, LINK, GLOO_ON_ONE_HOST = "shared memory", "link", "Gloo on one host"  # the paths of CPU tensors


class Usage(NamedTuple):
    """Where the training thread's seconds went. Measured only for `horovodrun --report`."""

    steps: int = 0
    seconds: float = 0.0
    transfer: float = 0.0  # the time blocked in transfers, copies included
    waiting: float = 0.0
    calls: int = 0  # the collectives that the user's code called directly
    path: str = ""
    could_use_powersgd: bool = False
    has_gpu_work: bool = False

    @property
    def compute(self) -> float:
        return self.seconds - self.transfer - self.waiting


class Wait(NamedTuple):
    group: str  # the process set, from name_group()
    key: str
    rule: int
    what: str
    where: str
    seconds: float


class Status(NamedTuple):
    steps: int = 0
    step_seconds: float | None = None
    waiting_share: float = 0.0
    where: str = ""  # the training thread's place in the user's code
    waits: Sequence[Wait] = ()
    # The keys of all pending requests, by process set. They are sent only once a wait is long.
    asked: Mapping[str, Sequence[str]] = {}
    blocked_seconds: float = 0.0  # how long no thread of this rank could have made a new request
    usage: Usage = Usage()

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Status:
        status = cls(*fields)
        return status._replace(waits=[Wait(*wait) for wait in status.waits], usage=Usage(*status.usage))

    def without_waits(self) -> Status:
        return self._replace(waits=(), asked={}, blocked_seconds=0.0)


def name_group(ranks: Sequence[int], is_global: bool) -> str:
    return "" if is_global else ",".join(map(str, ranks))


def ranks_of(group: str, size: int) -> Sequence[int]:
    return [int(rank) for rank in group.split(",")] if group else range(size)
