"""The interface between the engine and a collective, and the error for ranks that disagree about one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from horovod._control import PLAIN, name_ranks
from horovod._core.engine.planner import Key, Mismatch
from horovod._core.transport import Communicator, StreamOrder
from horovod._errors import MismatchError


class Operation:
    """One rank's part in one collective. When it is done, it also holds the result or the error."""

    kind: str
    rule = PLAIN  # See [Note: Shadowing] in _control/match_rules.py.
    name: Hashable = None  # With None, the engine uses the next number for this kind.
    spec: Hashable = ()  # plain values, such as shapes, on which all ranks must agree
    detail: Any = None  # plain values that may differ between ranks, such as an inline payload
    # With this, `details` may map every rank to None where all sent the same detail, which then must not be None. That
    # takes no work for each rank. Read them through common_detail().
    omits_equal_details = False

    sources: Sequence[Any] = ()  # the dense tensors that this rank gives to it
    order: StreamOrder | None = None  # is set if the operation has CUDA tensors
    stream_index = 0  # On a GPU, operations that differ in this can overlap. It must be the same on every rank.
    batch: str | None = None  # Operations with the same label may run as one. See [Note: Batches].
    can_linger = False  # It is small, so its request may wait a moment in case more follow.
    # With `can_linger`, its request waits for a thread that needs the result, though for no more than a moment.
    is_deferred = False
    timeout: float | None = None  # the seconds for which it may wait, in place of its group's limit
    on_done: Callable[[], None] | None = None  # is called under the engine's lock, so it must not block

    # The engine sets the rest.
    key: Key
    requested_at = 0.0  # is set only while tracing is on
    posted = False  # the request has been sent
    done = False
    withdrawn = False  # the planner cancelled it without an error
    result: Any = None
    error: BaseException | None = None

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> Any:
        """Run the collective, and return its result. All ranks call this together, each on its driver thread.

        `details` maps each rank that made the request to its `detail`, and must not be changed. A MismatchError must be
        raised by all ranks or by none. Any other error makes the process set unusable.
        """
        raise NotImplementedError

    def common_detail(self, details: dict[int, Any]) -> Any:
        """Return the detail that every rank sent, if `details` omits it. Otherwise return None."""
        return self.detail if details.get(0, ()) is None else None

    def execute_batch(self, communicator: Communicator, operations: Sequence[Any]) -> None:
        """Run `operations`, which share this one's `batch` and include it, and set the `result` of each."""
        raise NotImplementedError

    def shadow(self, key: Key, spec: Hashable) -> Operation:
        """Return an operation that takes this rank's part in another collective while this one waits."""
        raise NotImplementedError

    def is_ready(self) -> bool:
        """Whether collect() would raise at once, or give a result that the GPU has finished writing."""
        return self.done and (self.order is None or self.error is not None or self.order.has_finished())

    def collect(self) -> Any:
        """Return the result, or raise the error, on the thread that waited."""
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
        """Label the parts of a spec, so that an error can show where ranks differ."""
        return {}


def in_rank_order(details: dict[int, Any]) -> list[Any]:
    return [*map(details.__getitem__, sorted(details))]


def explain(mismatch: Mismatch, operation: Operation, ranks: Sequence[int]) -> MismatchError:
    """Build the error for a mismatch. `ranks` has the hvd.rank() of each member of the process set."""
    if mismatch.joined:
        return MismatchError(
            f"{operation.describe()} cannot run while {name_ranks(ranks[at] for at in mismatch.joined)} waits in "
            f"join(), which takes part in allreduce and barrier only. Move the {operation.kind} after join()."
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
