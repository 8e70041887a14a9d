"""The three requests through which gradients travel. A rank that waits in a later one serves the earlier ones."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from horovod._core import Communicator, Key, Operation
from horovod.torch._gradients.ledger import Ledger
from horovod.torch._gradients.reports import BUCKET, PASS, STEP, Report


class BucketReady(Operation):
    """Some gradients are complete, though the pass goes on."""

    kind = "gradient bucket"
    rule = BUCKET

    def __init__(self, ledger: Ledger, number: Any, own_rule: int = BUCKET) -> None:
        self._ledger, self._number, self._own_rule = ledger, number, own_rule
        self.name = number

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> None:
        self._ledger.reduce_bucket(communicator, self._number, self._own_rule, len(details) == communicator.size)

    def describe(self) -> str:
        return "the gradients of backward()"


class _Settlement(Operation):
    name = 0

    def __init__(self, ledger: Ledger, report: Callable[[], Report]) -> None:
        # The report is made when the operation runs: until then, serving other ranks can change it.
        self._ledger, self._report = ledger, report

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> list[Report]:
        return self._ledger.settle(communicator, self._report())

    def shadow(self, key: Key, spec: Hashable) -> Operation:
        return shadow(self._ledger, key, self.rule)


class PassEnded(_Settlement):
    kind = "backward"
    rule = PASS

    def describe(self) -> str:
        return "the gradients of backward()"


class StepReached(_Settlement):
    kind = "step"
    rule = STEP

    def __init__(self, ledger: Ledger, report: Callable[[], Report], optimizer: str, step: int) -> None:
        super().__init__(ledger, report)
        self.spec = optimizer, step

    def describe(self) -> str:
        return "optimizer.step()"

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return {"the optimizer": spec[0], "the number of steps taken": str(spec[1])}


def shadow(ledger: Ledger, key: Key, rule: int) -> Operation:
    """The part of a rank that waits at `rule`, in an operation that it has not asked for."""
    if key[0] == BucketReady.kind:
        return BucketReady(ledger, key[1], rule)
    return _Settlement(ledger, lambda: Report(rule))
