"""What the engine needs to know about an operation."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from horovod._control import PLAIN
from horovod._core.engine.planner import Key
from horovod._core.transport import Communicator, StreamOrder


class Operation:
    """One rank's part in one collective, and in time its outcome."""

    kind: str
    rule = PLAIN
    name: Hashable = None  # None takes the next number of its kind
    spec: Hashable = ()  # plain values that all ranks must agree on
    detail: Any = None  # plain values that are this rank's own

    order: StreamOrder | None = None  # if it touches CUDA tensors

    key: Key
    requested_at = 0.0  # if it is traced
    posted = False
    done = False
    withdrawn = False
    result: Any = None
    error: BaseException | None = None

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> Any:
        """Run on every rank at once, on any thread. `details` has an item for each rank that made the request.

        A MismatchError must be raised by all ranks or none. Any other error ends the process set.
        """
        raise NotImplementedError

    def shadow(self, key: Key, spec: Hashable) -> Operation:
        """While this operation waits, play this rank's part in one of a lower rule."""
        raise NotImplementedError

    def collect(self) -> Any:
        """Hand the outcome to the thread that waited for it."""
        if self.order is not None:
            self.order.collect(self.result)
        if self.error is not None:
            raise self.error
        return self.result

    def describe(self) -> str:
        name = self.key[1]
        return f"{self.kind} {name!r}" if isinstance(name, str) else f"unnamed {self.kind} number {name}"

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        """The parts of a spec in words, to show where ranks differ."""
        return {}


def in_rank_order(details: dict[int, Any]) -> list[Any]:
    return [details[rank] for rank in sorted(details)]
