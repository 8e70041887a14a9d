"""Collectives that are complete once they are matched: the barrier, and barriers that carry a few values."""

from __future__ import annotations

import dataclasses
from typing import Any

from horovod._control import STRICT
from horovod._core.engine import Operation
from horovod._core.transport import Communicator


class Barrier(Operation):
    kind = "barrier"

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> None:
        """The round that matched it was the barrier."""


class Agreement(Barrier):
    """A barrier that fails unless all ranks state the same facts."""

    rule = STRICT

    def __init__(self, kind: str, facts: dict[str, str]) -> None:
        self.kind, self.spec = kind, tuple(facts.items())

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return dict(spec)


class AnnounceProcessSet(Barrier):
    """Makes the global set take turns at launching kernels, from the same operation onwards on every rank."""

    kind = "add_process_set"
    name = "connect"

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> None:
        communicator.devices.orders_launches = True


@dataclasses.dataclass
class _CommitTracker:
    is_unannounced: bool = False  # this rank has committed, and its next check is to say so
    missed: int = 0  # that other ranks have made since this rank's last, while it waited in join()


commit_tracker = _CommitTracker()


class HostUpdateCheck(Operation):
    """A barrier, whose result says whether any rank has heard that workers are to come or go, and all are ready."""

    kind = "check_host_updates"

    def __init__(self, has_heard: bool, is_ready: bool) -> None:
        self.detail, commit_tracker.is_unannounced = (has_heard, is_ready, commit_tracker.is_unannounced), False

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> bool:
        have_heard, are_ready, have_saved = zip(*details.values(), strict=True)
        is_reset_due = any(have_heard) and all(are_ready)  # and then they save
        if communicator.rank not in details and (is_reset_due or any(have_saved)):
            commit_tracker.missed += 1
        return is_reset_due
