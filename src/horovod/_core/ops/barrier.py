"""Collectives that are complete once they are matched: the barrier, and barriers that carry a few values."""

from __future__ import annotations

from typing import Any

from horovod._control import STRICT
from horovod._core.engine import Operation
from horovod._core.transport import Communicator


class Barrier(Operation):
    kind = "barrier"

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> None:
        """There is nothing to do, since matching the request showed that every rank has arrived."""


class Agreement(Barrier):
    """A barrier that fails unless all ranks state the same facts."""

    rule = STRICT

    def __init__(self, kind: str, facts: dict[str, str]) -> None:
        self.kind, self.spec = kind, tuple(facts.items())

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return dict(spec)


class ReplicaVote(Operation):
    """Gives the value of each rank that is not in join(), or nothing if all ranks sent the same."""

    kind = "check of the replicas"
    omits_equal_details = True

    def __init__(self, value: Any) -> None:
        self.detail = (value,)

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> dict[int, Any]:
        return {} if self.common_detail(details) else {rank: value for rank, (value,) in details.items()}

    def describe(self) -> str:
        return "the check of the replicas in optimizer.step()"


class AnnounceProcessSet(Barrier):
    """Makes the global set order its kernel launches against other sets', from the same operation on every rank."""

    kind = "add_process_set"
    name = "connect"

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> None:
        communicator.devices.orders_launches = True
