"""What a coordinator tells its launcher. Workers appear by number, which in an elastic job is not their rank."""

from __future__ import annotations

from typing import NamedTuple

from horovod._control.health.worker_state import Fault


class Notice(NamedTuple):
    """A warning for the user. The job goes on."""

    text: str
    is_stall: bool = False


class Failed(NamedTuple):
    """A worker has raised an error that it did not catch, or its link has broken. It may never exit by itself."""

    fault: Fault


class Silent(NamedTuple):
    """A worker's heartbeat has stopped: it is frozen, or busy in code that holds the GIL. Repeats each second."""

    worker: int
    pid: int
    seconds: float


class Stuck(NamedTuple):
    """A deadlock, or a wait past the stall limit. The waiting ranks raise; the `late` workers may not notice."""

    text: str
    is_deadlock: bool
    late: list[int]


class Formed(NamedTuple):
    """A generation of an elastic job begins. The first has number 0."""

    number: int
    workers: list[int]  # in rank order


class Shortage(NamedTuple):
    """Every survivor is waiting, but there are too few to form a generation. This lasts until the next Formed."""

    present: int


class Dismissed(NamedTuple):
    """A worker was retired, or came too late. It now exits with code 0, which does not mean that training is over."""

    worker: int


class LeftEarly(NamedTuple):
    """A worker exited with code 0, but the others have asked to train on. So it is lost, and the job is not over."""

    worker: int


class StateLost(NamedTuple):
    """Every worker that held the training state is gone."""


class Checkpointed(NamedTuple):
    """A checkpoint is complete."""

    path: str


Event = Notice | Checkpointed | Failed | Silent | Stuck | Formed | Shortage | Dismissed | LeftEarly | StateLost
