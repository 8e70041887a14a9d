"""What only one rank knows, and how the others get a copy of it.

A rank's record is a dict of packed pieces. Each exchange carries only the pieces that have changed since the last.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from horovod._core import global_process_set, objects, rank, size
from horovod._elastic.checkpoints import capture_random_state, restore_random_state
from horovod._trainers.values import pack, unpack

Pieces = dict[str, bytes]
Record = dict[str, Any]  # the same, unpacked


def opened(pieces: Pieces) -> Record:
    return {name: unpack(data) for name, data in pieces.items()}


def section(record: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {name.removeprefix(f"{prefix}/"): value for name, value in record.items() if name.startswith(f"{prefix}/")}


def random_pieces(prefix: str) -> Pieces:
    """Each generator is a piece of its own, since a step leaves most of them as they were."""
    return {f"{prefix}/{name}": pack(state) for name, state in capture_random_state().items()}


def restore_random(record: Record, prefix: str) -> None:
    restore_random_state(section(record, prefix) or None)


class Records:
    """Every rank's record, as of the last exchange that this rank completed."""

    def __init__(self) -> None:
        self.by_rank: list[Pieces] = [{} for _ in range(size())]  # An exchange replaces this list, and its dicts.

    def is_news(self, own: Pieces) -> bool:
        return own != self.by_rank[rank()]

    def exchange(self, own: Pieces, vote: Any, name: str) -> tuple[list[Any], bool]:
        """A collective. Return all ranks' votes, and whether any record has changed."""
        sent = self.by_rank[rank()]
        changes = {key: own.get(key) for key in own.keys() | sent.keys() if own.get(key) != sent.get(key)}
        answers = objects.allgather_object((changes, vote), name, global_process_set)
        self.by_rank = [
            {key: data for key, data in (old | new).items() if data is not None} if new else old
            for old, (new, _) in zip(self.by_rank, answers, strict=True)
        ]
        return [vote for _, vote in answers], any(new for new, _ in answers)
