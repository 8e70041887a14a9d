"""Putting a disagreement between ranks into words."""

from __future__ import annotations

from collections.abc import Sequence

from horovod._control import name_ranks
from horovod._core.engine.operation import Operation
from horovod._core.engine.planner import Mismatch
from horovod._errors import MismatchError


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
