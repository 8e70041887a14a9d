"""What a worker's heartbeat says about it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

HEARTBEAT_SECONDS = 0.5
NEXT_GENERATION = "next generation"  # the key of the wait between two generations of an elastic job
CONNECTING = "connecting"  # the key of the wait while the ranks of an elastic job connect a process set
EVERY_KEY = "*"  # stands for the pending requests of a rank that has too many to list
ANY_RANK = "any rank"  # the key of a wait for a message from any member of a group
POINT_TO_POINT = ("send to ", "recv from ")  # the first words that describe a send, and a receive
TORCH_GROUP = "torch.distributed"  # ends the name of each group that belongs to the torch.distributed back end
OWN_GPU = "own GPU"  # the key of a wait for kernels that this rank itself queued before a collective
SHARED_MEMORY, LINK, GLOO_ON_ONE_HOST = "shared memory", "link", "Gloo on one host"  # the paths of CPU tensors


class Usage(NamedTuple):
    """Where the training thread's seconds went, from the end of a generation's first step to the end of its latest.

    Some of `transfer` may really be waiting. See [Note: Transfer and waiting].
    """

    steps: int = 0
    seconds: float = 0.0
    transfer: float = 0.0  # the time blocked in transfers, copies included
    waiting: float = 0.0
    calls: int = 0  # the collectives that the user's code called directly
    path: str = ""
    could_compress: bool = False
    has_gpu_work: bool = False
    data: float = 0.0  # the time spent waiting for a DataLoader
    bytes: int = 0  # in the tensors that the rank gave to collectives
    is_torch_script: bool = False  # It trains with torch.distributed, and has no DistributedOptimizer.

    @property
    def compute(self) -> float:
        return self.seconds - self.data - self.transfer - self.waiting


class StepTime(NamedTuple):
    """The seconds of one step, as in Usage. All ranks of a generation give a step the same number."""

    number: int
    seconds: float
    data: float
    transfer: float
    waiting: float


class Memory(NamedTuple):
    """A process's bytes at the end of a recent step."""

    host: int = 0  # resident, and not backed by a file
    gpu: int = 0  # in PyTorch's tensors on the current GPU


class Snapshot(NamedTuple):
    """A rank's answer to the coordinator's command "snapshot". A rank that raises an error sends one unasked."""

    stacks: Mapping[str, Sequence[str]]  # by the thread's name, with the innermost call last
    calls: Sequence[str]  # its latest collectives, oldest first


class Wait(NamedTuple):
    group: str  # the process set, from name_group()
    key: str
    rule: int
    what: str
    where: str
    seconds: float
    # These are set for a call that no engine of Roundel's waits in. See [Note: Watching calls].
    call_number: int = 0
    timeout: float | None = None  # the seconds after which its back end gives up
    is_on_host: bool = False  # The numbered call is on CPU tensors.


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
    reached: Mapping[str, int] = {}  # the number of the latest call that the device has reached, by group
    doing: str = ""  # what the training thread's stack shows, such as "waits for data"
    seconds_since_step: float | None = None
    idle_seconds: float = 0.0  # since the rank last finished a step or a collective
    longest_pause: float = 0.0  # the longest earlier such time, after its first step
    # Some of the steps since the last heartbeat. They are chosen by their numbers, so the ranks choose the same ones.
    step_times: Sequence[StepTime] = ()
    memory: Memory = Memory()
    round_trip: float = 0.0  # the seconds to the coordinator and back, as the kernel has measured them
    used_settings: Sequence[str] = ()  # the fields of Settings that have had an effect, of those that may have none

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Status:
        status = cls(*fields)
        return status._replace(
            waits=[Wait(*wait) for wait in status.waits],
            usage=Usage(*status.usage),
            step_times=[StepTime(*step) for step in status.step_times],
            memory=Memory(*status.memory),
        )

    def without_waits(self) -> Status:
        return self._replace(waits=(), asked={}, blocked_seconds=0.0, idle_seconds=0.0, step_times=())


def name_group(ranks: Sequence[int], is_global: bool, title: str = "", key: str = "") -> str:
    """Return the name under which all members report a group.

    A process set is known by its ranks. Other groups may have the same ranks, so they add a unique `key`, and the
    `title` that messages show.
    """
    members = "" if is_global else ",".join(map(str, ranks))
    return f"{members}|{title}|{key}" if key else members


def title_of(group: str) -> str:
    """Return the words that name a group in a message, or nothing if it goes without saying."""
    return group.split("|")[1] if "|" in group else group and f"process set [{group}]"


def ranks_of(group: str, size: int) -> Sequence[int]:
    members = group.partition("|")[0]
    return [int(rank) for rank in members.split(",")] if members else range(size)
