"""Pieces of optimizer state: cutting them, concatenating them, and moving them to the ranks that want them."""

from __future__ import annotations

import copy
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from horovod._core import CPU, Communicator
from horovod._errors import MismatchError
from horovod._torch_private import map_leaves
from horovod.torch._sharding.assignment import Assignment, Rows

StateEntry = dict[str, Any]  # one parameter's entry in optimizer.state, for some of its rows; it may be nested
HeldPieces = Mapping[tuple[str, Rows], StateEntry | bytes]  # the pieces that a rank has, some of them serialized


def _has_rows(value: Any, rows: Rows) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() > 1 and len(value) == rows[1] - rows[0]


def is_empty(state: Any) -> bool:
    """An optimizer may keep a bare tensor as a parameter's entry, which has no truth value."""
    return isinstance(state, dict) and not state


def cut(state: StateEntry, held: Rows, wanted: Rows) -> StateEntry:
    """Values without rows, such as the count of steps, belong to every piece."""
    if held == wanted:
        return copy.copy(state)
    start, count = wanted[0] - held[0], wanted[1] - wanted[0]
    # Unlike a slice, narrow_copy() also takes a sparse tensor, such as SGD's momentum for a sparse gradient.
    return map_leaves(lambda each: each.narrow_copy(0, start, count) if _has_rows(each, held) else each, state)


def concatenate(parts: Sequence[tuple[Rows, StateEntry]]) -> StateEntry:
    """The parts are in the order of their rows."""
    rows, first = parts[0]
    if len(parts) == 1:
        return first

    def joined(*values: Any) -> Any:
        return torch.cat([value.cpu() for value in values]) if _has_rows(values[0], rows) else values[0]

    return map_leaves(joined, *(state for _, state in parts))


def merge_shards(shares: Sequence[tuple[Any, Rows, StateEntry]]) -> dict[Any, StateEntry]:
    """The `state` of an optimizer's state_dict(), from all ranks' pieces of it. Each piece comes with its key."""
    by_key: dict[Any, dict[Rows, StateEntry]] = {}
    for key, rows, state in shares:
        if not is_empty(state):
            by_key.setdefault(key, {})[rows] = state
    return {
        key: concatenate([(rows, found[rows]) for rows in _tiling(found, list(found))]) for key, found in by_key.items()
    }


def serialize(state: StateEntry) -> bytes:
    torch.save(state, stream := io.BytesIO())
    return stream.getvalue()


def opened(piece: StateEntry | bytes) -> StateEntry:
    return torch.load(io.BytesIO(piece), map_location=CPU, weights_only=False) if isinstance(piece, bytes) else piece


def as_tensor(data: bytes | bytearray) -> torch.Tensor:
    writable = data if isinstance(data, bytearray) else bytearray(data)
    return torch.frombuffer(writable, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8, device=CPU)


def _broadcast(communicator: Communicator, piece: StateEntry | bytes | None, root: int) -> bytes:
    data = b"" if piece is None else piece if isinstance(piece, bytes) else serialize(piece)
    length = communicator.allgather_object(len(data))[root]
    buffer = bytearray(data) if communicator.rank == root else bytearray(length)
    communicator.transport_for_pickles().broadcast(as_tensor(buffer), root)
    return bytes(buffer)


def _covers(held: Rows, wanted: Rows) -> bool:
    return held[0] <= wanted[0] and wanted[1] <= held[1]


def exchange(
    communicator: Communicator, held_pieces: HeldPieces, wanted: Assignment
) -> Iterator[tuple[str, StateEntry]]:
    """A collective that yields the pieces that this rank wants. Only one piece is in transit at a time.

    If no rank has some of the rows, every rank raises before anything has moved.
    """
    holders: dict[str, dict[Rows, list[int]]] = {}
    for rank, keys in enumerate(communicator.allgather_object(sorted(held_pieces))):
        for name, rows in keys:
            holders.setdefault(name, {}).setdefault(rows, []).append(rank)
    # For each parameter, the pieces that make up the rows of the ranks that lack theirs.
    transfers: dict[str, list[Rows]] = {}
    for name, wishes in sorted(wanted.items()):
        pieces = holders.get(name, {})
        lacking = [
            rows
            for rank, rows in wishes.items()
            if not any(rank in ranks and _covers(held, rows) for held, ranks in pieces.items())
        ]
        transfers[name] = _tiling(pieces, lacking)
        if lacking and not transfers[name]:
            raise MismatchError(
                f"No rank has the sharded optimizer state of {name!r} for all its rows. If the parameter was "
                "resized, delete its entry in optimizer.state on every rank. If ranks have gone, resume from a "
                "checkpoint: an elastic job keeps a second copy of each share only for an optimizer in its TorchState."
            )

    me = communicator.rank
    for name, tiles in transfers.items():
        mine, parts = wanted[name].get(me), []
        for tile in tiles:
            root = holders[name][tile][0]
            data = _broadcast(communicator, held_pieces[name, tile] if root == me else None, root)
            if mine and (part := (max(tile[0], mine[0]), min(tile[1], mine[1])))[0] < part[1]:
                parts.append((part, cut(opened(data), tile, part)))
        if mine:
            own = [held for held, ranks in holders[name].items() if me in ranks and _covers(held, mine)]
            yield name, cut(opened(held_pieces[name, own[0]]), own[0], mine) if own else concatenate(parts)


def _tiling(pieces: Mapping[Rows, object], lacking: Sequence[Rows]) -> list[Rows]:
    """Pieces that lie end to end over all the lacking rows, or none if there is a gap."""
    tiles: list[Rows] = []
    row, stop = min((rows[0] for rows in lacking), default=0), max((rows[1] for rows in lacking), default=0)
    while row < stop:
        fitting = [piece for piece in pieces if piece[0] <= row < piece[1] and (not tiles or piece[0] == row)]
        if not fitting:
            return []
        tiles.append(max(fitting, key=lambda each: each[1]))
        row = tiles[-1][1]
    return tiles
