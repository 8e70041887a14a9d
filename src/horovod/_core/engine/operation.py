"""What the engine needs to know about an operation."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from horovod._control import PLAIN, name_ranks
from horovod._core.engine.planner import Key, Mismatch
from horovod._core.transport import Communicator, StreamOrder
from horovod._errors import MismatchError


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
    return [*map(details.__getitem__, sorted(details))]


def explain(mismatch: Mismatch, operation: Operation, ranks: Sequence[int]) -> MismatchError:
    """`ranks` has the user's number for each member of the process set."""
    if mismatch.joined:
        return MismatchError(
            f"{operation.describe()} cannot run while {name_ranks(ranks[at] for at in mismatch.joined)} waits in "
            f"join(), which stands in for allreduce and barrier only. Move the {operation.kind} after join()."
        )
    one_kind = len({key for key, _ in mismatch.sides}) == 1
    sides = [
        (operation.facts(spec) if one_kind else {"collective": key[0]}, [ranks[at] for at in members])
        for (key, spec), members in mismatch.sides.items()
    ]
    return MismatchError(
        f"The ranks disagree about {operation.describe()}: {differences(sides)}. "
        "Every rank must make this call with the same arguments."
    )


def differences(sides: Sequence[tuple[dict[str, str], Sequence[int]]], most: int = 3) -> str:
    """Name the first facts on which groups of ranks differ, with each group's value."""
    found = []
    for label in dict.fromkeys(label for facts, _ in sides for label in facts):
        values: dict[str, list[int]] = {}
        for facts, ranks in sides:
            values.setdefault(facts.get(label, "missing"), []).extend(ranks)
        if len(values) > 1:
            found.append(f"{label} is " + " but ".join(f"{text} on {name_ranks(at)}" for text, at in values.items()))
    return "; ".join(found[:most]) + (f"; and {len(found) - most} more" if len(found) > most else "")
