"""The three requests through which gradients travel. A rank that waits in a later one serves the earlier ones."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from horovod._control.levels import BUCKET, PASS, STEP
from horovod._core.operation import Operation
from horovod._core.planner import Key
from horovod._core.transport.channels import Channels
from horovod.torch._gradients.ledger import Ledger
from horovod.torch._gradients.reports import Report


class BucketReady(Operation):
    """Some gradients are complete, though the pass goes on."""

    kind = "gradient bucket"
    level = BUCKET

    def __init__(self, ledger: Ledger, number: Any, own_level: int = BUCKET) -> None:
        self._ledger, self._number, self._own_level = ledger, number, own_level
        self.name = number

    def execute(self, channels: Channels, details: dict[int, Any]) -> None:
        self._ledger.reduce_bucket(channels, self._number, self._own_level, len(details) == channels.size)

    def describe(self) -> str:
        return "the gradients of backward()"


class _Settlement(Operation):
    name = 0

    def __init__(self, ledger: Ledger, report: Callable[[], Report]) -> None:
        # The report is made when the operation runs: until then, serving other ranks can change it.
        self._ledger, self._report = ledger, report

    def execute(self, channels: Channels, details: dict[int, Any]) -> list[Report]:
        return self._ledger.settle(channels, self._report())

    def stand_in(self, key: Key, spec: Hashable) -> Operation:
        return stand_in(self._ledger, key, self.level)


class PassEnded(_Settlement):
    kind = "backward"
    level = PASS

    def describe(self) -> str:
        return "the gradients of backward()"


class StepReached(_Settlement):
    kind = "step"
    level = STEP

    def __init__(self, ledger: Ledger, report: Callable[[], Report], optimizer: str, step: int) -> None:
        super().__init__(ledger, report)
        self.spec = optimizer, step

    def describe(self) -> str:
        return "optimizer.step()"

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return {"the optimizer": spec[0], "the number of steps taken": str(spec[1])}


def stand_in(ledger: Ledger, key: Key, level: int) -> Operation:
    """The part of a rank that waits at `level`, in an operation that it has not asked for."""
    if key[0] == BucketReady.kind:
        return BucketReady(ledger, key[1], level)
    return _Settlement(ledger, lambda: Report(level))
