"""One rank's batches of a table.

[Note: Shards]
In each pass over a table, all ranks put its row groups into the same order, and each takes a run of consecutive rows.
The runs differ in length by one row at most, however uneven the row groups are, and together they cover every row once.
All ranks cut their runs into the same number of batches, so none waits for another's step. The last batch takes the
rest of a run, and so may be shorter than the others or up to two rows longer.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Iterator

import numpy as np

from horovod.spark._tables.table import Table

Batch = dict[str, np.ndarray]
_SHUFFLE_BYTES = 2**23


class Shard:
    """See [Note: Shards]. It holds a bounded number of rows at a time."""

    def __init__(
        self,
        table: Table,
        rank: int,
        size: int,
        batch_size: int,
        seed: int | None = None,
        shuffle_rows: int | None = None,
        steps: int | None = None,
    ) -> None:
        """Without a `seed` the rows stay in order. With `steps`, an epoch goes on from where the last one ended."""
        if table.rows < size:  # Only a table for validation can be so short, and every rank then reads all of it.
            rank, size = 0, 1
        self._table, self._rank, self._batch_size, self._seed = table, rank, batch_size, seed
        self._start, self._stop = table.rows * rank // size, table.rows * (rank + 1) // size
        # A single row joins the batch before it, since batch norm cannot train on one.
        self._batches = max(1, math.ceil((table.rows // size - (batch_size > 1)) / batch_size))
        row_bytes = sum(8 * math.prod(column.shape) for column in table.columns.values())
        self._shuffle_rows = shuffle_rows or max(batch_size, _SHUFFLE_BYTES // max(1, row_bytes))
        self.steps = steps or self._batches  # in an epoch
        self._lock = threading.Lock()
        self._stream: Iterator[Batch] = iter(())
        self._next = 0  # the position of the stream's next batch, counted over all passes

    def epoch(self, number: int) -> Iterator[Batch]:
        return (self.batch(number, index) for index in range(self.steps))

    def batch(self, epoch: int, index: int) -> Batch:
        """Return any batch. Asking for them in order reads each row once."""
        number, offset = divmod(position := epoch * self.steps + index, self._batches)
        with self._lock:
            if position != self._next or not offset:
                self._stream = self._read_pass(number)
                for _ in range(offset):
                    next(self._stream)
            self._next = position + 1
            return next(self._stream)

    def _read_pass(self, number: int) -> Iterator[Batch]:
        parts, rows = self._read_run(number), self._stop - self._start
        if self._seed is not None:
            random = np.random.default_rng([self._seed, number, self._rank + 1])
            blocks = _cut(parts, (min(self._shuffle_rows, rows - done) for done in range(0, rows, self._shuffle_rows)))
            parts = (_take(block, random.permutation(_length(block))) for block in blocks)
        last = self._batches - 1
        return _cut(
            parts, (self._batch_size if at < last else rows - last * self._batch_size for at in range(last + 1))
        )

    def _read_run(self, number: int) -> Iterator[Batch]:
        groups, done = self._table.row_groups, 0
        if self._seed is not None:
            groups = [groups[at] for at in np.random.default_rng([self._seed, number]).permutation(len(groups))]
        for group in groups:
            if (start := max(0, self._start - done)) < (stop := min(group.rows, self._stop - done)):
                yield from self._table.read(group, start, stop)
            done += group.rows


def _length(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def _take(batch: Batch, rows: slice | np.ndarray) -> Batch:
    return {name: array[rows] for name, array in batch.items()}


def _cut(parts: Iterator[Batch], lengths: Iterable[int]) -> Iterator[Batch]:
    """Yield the rows of `parts` in new arrays of the given lengths."""
    rest: Batch | None = None
    for missing in lengths:
        pieces = []
        while missing:
            part = rest or next(parts)
            pieces.append(_take(part, slice(missing)))
            rest = _take(part, slice(missing, None)) if _length(part) > missing else None
            missing -= _length(pieces[-1])
        yield {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
