"""The state between init() and shutdown().

[Note: Dormant sessions]
A group of the torch.distributed back end needs a session too, for its coordinator and its watchdog. It uses that of
hvd.init() if there is one. Otherwise it opens a dormant session, which Horovod's API does not see. If that session
covers the whole job, a later hvd.init() takes it over, so that one watchdog sees the calls of both APIs. In the same
way, hvd.shutdown() leaves its session dormant while a group of all its ranks is open.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from horovod._core.bootstrap import Membership, own_host
from horovod._core.diagnostics import SampleSender, Timeline, watchdog_of
from horovod._core.engine import Engine
from horovod._core.runtime.groups import Group
from horovod._core.runtime.job_engine import JobContext
from horovod._core.runtime.process_set_table import ProcessSetTable
from horovod._core.runtime.process_sets import NOT_INITIALIZED
from horovod._core.transport import prepare_devices
from horovod._errors import MismatchError
from horovod._settings import Settings


class DefaultGroup(NamedTuple):
    """The group of hvd.init_process_group(), which ends with its session and is made anew in the next generation."""

    destroy: Callable[[], None]
    create: Callable[[], None]


class Session:
    """This process's state in one generation of a job."""

    has_checkpointer = False  # Some state of this process keeps checkpoints.
    running_checkpointers = 0  # This many of those states are under hvd.elastic.run now.
    expects_checkpoints = False  # This process has been rank 0 of a job with a folder for them.

    def __init__(self, settings: Settings, membership: Membership, timeline: Timeline | None = None) -> None:
        self.settings, self.membership, self.placement = settings, membership, membership.placement
        Session.expects_checkpoints |= settings.checkpoint_dir is not None and self.placement.rank == 0
        client, title = membership.client, f"rank {self.placement.rank} on {own_host()}"
        self.timeline = timeline or Timeline(client, client.worker if client else 0, title)
        self.watchdog = watchdog_of(membership.client) if membership.client else None
        self.samples: SampleSender | None = None  # None where the checks for mistakes are off
        if client and settings.has_checks and self.placement.size > 1 and not membership.is_provisional:
            self.samples = SampleSender(client, membership.key, self.placement.rank)
        address = client.address if client else None
        prepare_devices(address, self.placement.rank, self.placement.local_size, settings.transport)
        self.context = JobContext(settings, membership, self.watchdog)
        self.sets = ProcessSetTable(self.context)
        self.groups: list[Group] = []  # the open groups of the torch.distributed back end
        self.serials = itertools.count()  # numbers the groups of hvd.init_process_group()
        # Each raises MismatchError if the job's result is wrong. They run as this rank leaves, and do not communicate.
        self.final_checks: list[Callable[[], None]] = []
        self.default_group: DefaultGroup | None = None
        if self.watchdog and not membership.is_provisional:
            self.watchdog.enter(membership.key, membership.workers, settings, own_host(), membership.is_elastic)

    @property
    def is_usable(self) -> bool:
        """Whether new groups can be connected in it."""
        return self.watchdog is None or self.watchdog.is_generation_usable(self.membership.key)

    def start_timeline_if_asked(self) -> None:
        # In Horovod, DYNAMIC means that only start_timeline() starts it.
        if self.settings.timeline not in (None, "DYNAMIC"):
            self.timeline.start(str(self.settings.timeline), self.settings.marks_cycles)

    def run_final_checks(self) -> MismatchError | None:
        try:
            while self.final_checks:
                self.final_checks.pop()()
        except MismatchError as error:
            return error
        return None

    def close_groups(self) -> None:
        while self.groups:
            self.groups.pop().close()

    def leave(self, how: str) -> None:
        finish_gpu_work([engine for group in self.groups for engine in group.engines])
        if self.samples:
            self.samples.finish()
        self.timeline.stop(for_followers_too=False)
        if self.watchdog:
            self.watchdog.leave(how)
        self.close_groups()


_session: Session | None = None
dormant: list[Session] = []  # See [Note: Dormant sessions].


def current() -> Session:
    if _session is None:
        raise ValueError(NOT_INITIALIZED)
    return _session


def all_sessions() -> list[Session]:
    return [*([_session] if _session else []), *dormant]


def is_initialized() -> bool:
    """Whether init() has been called, and shutdown() has not."""
    return _session is not None


def set_current(session: Session | None) -> None:
    global _session
    _session = session


def finish_gpu_work(engines: Sequence[Engine]) -> None:
    """Wait for the kernels while the watchdog can still name a rank that holds them up. Abort all if one fails."""
    try:
        for engine in engines:
            if engine.communicator.devices.is_asynchronous:
                engine.wait_for_devices()
    except RuntimeError:
        for engine in engines:
            engine.communicator.devices.abort()
