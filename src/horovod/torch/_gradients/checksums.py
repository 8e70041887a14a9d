"""Finding out whether the ranks edited a reduced gradient in the same way, without making the host wait for a GPU.

[Note: Edited gradients]
Clipping changes a reduced gradient in the same way on every rank, and then nothing needs to be sent. Any other edit
must be averaged, or the replicas would drift apart. On the CPU the ranks compare a checksum at every step.

Reading a checksum from a GPU would stall the host, so that is done only until an optimizer's edits have been alike for
three steps. Then the GPUs compare checksums among themselves, in one small allreduce, and set a flag if they differ.
The flag reaches the host a step or two later. A difference is then too late to mend, and raises on every rank. A rank
also reads the flag when it leaves the job, which covers the last steps, and the replays of a CUDA graph.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import NoReturn

import torch

from horovod._core import (
    Communicator,
    HostCopy,
    ReduceOp,
    Reduction,
    accelerator,
    hash_tensor,
    is_capturing,
    refuse_capture,
    session,
)
from horovod._errors import MismatchError

DEFERRED = -1  # in place of a checksum

_EXACT_STEPS = 3
# The bits are summed along the rows and the columns of a table. With an odd width, negating whole rows shows too.
_ROW_WORDS = 1021
_BATCH_BYTES = 2**13 * _ROW_WORDS * 4  # About 32 MB are copied at a time, which bounds the temporary memory.
_MAX = Reduction(ReduceOp.Max)


def checksum(tensor: torch.Tensor) -> int:
    """Like hash_tensor(), for a sparse tensor too."""
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        return checksum(tensor.indices()) ^ checksum(tensor.values())
    return hash_tensor(tensor)


def is_slow_to_read(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu and not tensor.is_sparse


def sums_of_bits(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return checksums of tensors on one device, as int32 values there. It takes a few kernels for each 32 MB.

    Integer sums wrap around and do not depend on the order of addition, so equal bits give equal sums on any GPU.
    """
    sums: list[torch.Tensor] = []
    for pieces in _batches(tensors):
        length, row_length = sum(map(len, pieces)), _ROW_WORDS * 4
        padding = pieces[0].new_zeros(-length % row_length)  # After it, the bytes fill whole rows for any dtype.
        table = torch.cat([*pieces, padding]).view(torch.int32).view(-1, _ROW_WORDS)
        sums += table.sum(0, dtype=torch.int32), table.sum(1, dtype=torch.int32)
    return torch.cat(sums)


def _batches(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Cut the tensors into flat pieces, and group those by dtype, up to the size of a batch."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        limit, length = _BATCH_BYTES // dtype.itemsize, 0
        batch: list[torch.Tensor] = []
        for flat in [tensor.reshape(-1) for tensor in tensors if tensor.dtype == dtype]:
            for piece in flat.split(limit) if len(flat) > limit else [flat]:
                if length + len(piece) > limit:
                    yield batch
                    batch, length = [], 0
                batch.append(piece)
                length += len(piece)
        yield batch


def refuse_late_difference(name: str | None) -> NoReturn:
    raise MismatchError(
        f"In a recent step the ranks changed {f'the gradient of {name!r}' if name else 'a gradient'} in different ways "
        "after it was reduced, so their weights now differ. On a GPU that is noticed too late to average the changes. "
        "Call optimizer.synchronize() after such an edit, and step inside skip_synchronize()."
    )


class EditChecks:
    """One process set's state for [Note: Edited gradients]. Every rank makes the same choices."""

    def __init__(self) -> None:
        self._alike_steps: collections.Counter[int] = collections.Counter()  # by TrackedOptimizer.number
        self._has_differed = False
        self._flag: torch.Tensor | None = None  # on the GPU; true once the deferred checksums have differed
        self._flag_copy: HostCopy | None = None

    def checksums(self, optimizer: int, gradients: Sequence[torch.Tensor], is_exact: bool) -> list[int]:
        if not any(map(is_slow_to_read, gradients)):
            return list(map(checksum, gradients))
        if is_exact or self._has_differed:
            refuse_capture("A comparison of edited gradients", "Edit them alike on all ranks, after synchronize().")
        elif self._alike_steps[optimizer] >= _EXACT_STEPS or is_capturing():
            return [DEFERRED if is_slow_to_read(gradient) else checksum(gradient) for gradient in gradients]
        return list(map(checksum, gradients))

    def note_exact_result(self, optimizers: Iterable[int], were_alike: bool, device: torch.device) -> None:
        self._alike_steps.update(set(optimizers) if were_alike else ())
        self._has_differed |= not were_alike
        self._flag_on(device)  # It is made now, because a graph that made it would clear it at each replay.

    def _flag_on(self, device: torch.device) -> torch.Tensor:
        if self._flag is None:
            self._flag = torch.zeros((), dtype=torch.bool, device=device)
            session.current().final_checks.append(self._check_finally)
        return self._flag

    def compare_on_gpu(self, communicator: Communicator, gradients: Sequence[torch.Tensor], is_joined: bool) -> None:
        """Every rank calls this in the same step. One that has joined passes any tensors of the right forms."""
        devices = list(dict.fromkeys(gradient.device for gradient in gradients))
        sums = [sums_of_bits([gradient for gradient in gradients if gradient.device == device]) for device in devices]
        own = torch.cat([part.to(devices[0]) for part in sums])
        # The complement reverses the order of integers, so one maximum gives both the largest sum and the smallest.
        extremes = torch.stack([own, ~own])
        if is_joined:
            extremes.fill_(_MAX.neutral(torch.int32))
        _MAX.allreduce(communicator, [extremes], [extremes])
        flag = self._flag_on(devices[0])
        flag.logical_or_((extremes[0] != ~extremes[1]).any().to(flag.device))
        if self._flag_copy is None and not is_capturing():
            self._flag_copy = HostCopy(flag.reshape(1))

    def has_seen_difference(self) -> bool:
        """Whether a set flag has reached the host. It never waits."""
        if self._flag_copy is None or is_capturing() or (values := self._flag_copy.values()) is None:
            return False
        self._flag_copy = None
        return bool(values[0])

    def note_difference(self) -> None:
        """All ranks are about to raise. If the script goes on, its edits are compared exactly, and averaged."""
        self._has_differed, self._flag, self._flag_copy = True, None, None

    def _check_finally(self) -> None:
        if self._flag is not None:
            accelerator.synchronize(self._flag.device)
            if self._flag.item():
                refuse_late_difference(None)
