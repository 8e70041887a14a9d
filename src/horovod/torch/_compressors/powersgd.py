"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): each gradient matrix travels as two thin factors."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from horovod._core import Communicator, Reduction, broadcast_all, is_plain_memory
from horovod._counts import whole_count
from horovod._errors import ArgumentError
from horovod.torch._compressors.error_feedback import ErrorFeedback, Parameter

_LEAST_SAVING = 2  # a matrix is sent uncompressed unless its factors are this many times smaller
_BLOCK_BYTES = 2**18  # the bytes of a matrix that each CPU thread processes at a time, so that they stay in its cache


@dataclasses.dataclass
class _Memory:
    error: torch.Tensor  # error feedback: the part of this rank's gradients that it has not yet sent
    right: torch.Tensor  # the warm start: the last right factor, with its rows normalized


class PowerSGD(ErrorFeedback):
    """Sends each gradient matrix as two thin factors, and adds what they miss to the next."""

    __module__ = "horovod.torch.compression"

    def __init__(self, rank: int = 4, start_step: int = 0) -> None:
        """`rank` is the width of the factors. The first `start_step` reductions are exact."""
        self._rank, self._start_step = whole_count(rank, "rank"), whole_count(start_step, "start_step", least=0)
        super().__init__()
        self._steps = 0
        self._memories: weakref.WeakKeyDictionary[Parameter, _Memory] = weakref.WeakKeyDictionary()
        self._loaded: dict[str, _Memory] = {}

    def __repr__(self) -> str:
        return f"powersgd(rank={self._rank}, start_step={self._start_step})"

    def _arguments(self) -> tuple[Any, ...]:
        return self._rank, self._start_step

    def _export(self) -> dict[str, Any]:
        memories = self._loaded | {parameter.name: memory for parameter, memory in self._memories.items()}
        return {"steps": self._steps, "memories": {name: dict(vars(memory)) for name, memory in memories.items()}}

    def _import(self, state: dict[str, Any]) -> None:
        if state.keys() != {"steps", "memories"}:
            raise ArgumentError(f"Compression.{self!r} needs the state_dict() of one like it.")
        memories = state["memories"].items()
        self._loaded = {name: _Memory(saved["error"].clone(), saved["right"].clone()) for name, saved in memories}
        self._steps, self._memories = state["steps"], weakref.WeakKeyDictionary()

    def _remainders(self) -> Iterable[torch.Tensor]:
        return [memory.error for memory in self._memories.values()]

    def _reduce_bucket(
        self,
        communicator: Communicator,
        reduction: Reduction,
        parameters: Sequence[Parameter],
        gradients: Sequence[torch.Tensor],
        is_joined: bool,
        is_first: bool,
    ) -> None:
        if is_first:
            self._count_step(communicator)
        is_due = self._steps > self._start_step
        pairs = [
            pair for pair in zip(parameters, gradients, strict=True) if is_due and self._is_worth_compressing(pair[1])
        ]
        whole = [gradient for gradient in gradients if not (is_due and self._is_worth_compressing(gradient))]
        matrices, memories = [matrix for _, matrix in pairs], [self._memory_of(*pair) for pair in pairs]

        # The factors are made transposed, since the thin products then run faster.
        lefts = [_add_and_project(memory, matrix, is_joined) for memory, matrix in zip(memories, matrices, strict=True)]
        reduction.allreduce(communicator, sent := [*lefts, *whole], sent)
        if not matrices:
            if is_due:
                self._note_overflow(~_are_finite(whole))
            return
        lefts = [torch.linalg.qr(left.T).Q.contiguous() for left in lefts]
        rights = [_project_and_subtract(memory, left) for memory, left in zip(memories, lefts, strict=True)]
        reduction.allreduce(communicator, rights, rights)
        # The last bits of a QR depend on the number of threads, which can differ between hosts.
        broadcast_all(communicator, lefts, 0)

        for matrix, left, right in zip(matrices, lefts, rights, strict=True):
            _expand(left, right, matrix)
        is_finite = _are_finite([*rights, *whole])
        for memory, right in zip(memories, rights, strict=True):
            lengths = torch.linalg.vector_norm(right, dim=1, keepdim=True)
            memory.right = torch.where(is_finite & (lengths > 0) & lengths.isfinite(), right / lengths, memory.right)
        self._note_overflow(~is_finite)

    def _count_step(self, communicator: Communicator) -> None:
        if self._start_step:  # a new elastic worker, or a rank that loaded no checkpoint, has counted fewer steps
            self._steps = max(communicator.allgather_object(self._steps))
        self._steps += 1

    def _is_worth_compressing(self, gradient: torch.Tensor) -> bool:
        if gradient.ndim < 2 or not gradient.is_floating_point() or not gradient.numel():
            return False
        return _LEAST_SAVING * self._rank * (len(gradient) + gradient.numel() // len(gradient)) <= gradient.numel()

    def _memory_of(self, parameter: Parameter, gradient: torch.Tensor) -> _Memory:
        rows, columns = len(gradient), gradient.numel() // len(gradient)
        like: Any = {"dtype": torch.promote_types(gradient.dtype, torch.float32), "device": gradient.device}
        memory = self._memories.get(parameter) or self._loaded.pop(parameter.name, None)
        if memory is None or memory.error.shape != (rows, columns) or len(memory.right) != self._rank:
            # A generator of its own leaves the user's random numbers as they are.
            generator = torch.Generator().manual_seed(rows * columns)
            right = torch.randn(self._rank, columns, generator=generator, dtype=torch.float32, device="cpu")
            memory = _Memory(torch.zeros(rows, columns, **like), right)
        self._memories[parameter] = memory = _Memory(memory.error.to(**like), memory.right.to(**like))
        return memory


def _are_finite(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.stack([tensor.isfinite().all() for tensor in tensors]).all()


def _product(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return torch.mm(first, second, out=first.new_empty(len(first), second.shape[1]))  # autocast leaves `out` alone


def _add_and_project(memory: _Memory, gradient: torch.Tensor, is_joined: bool) -> torch.Tensor:
    """Add the gradient to the error, and return this rank's left factor, transposed.

    Each block of rows is projected right after its addition, while it is still in the cache.
    """
    if is_joined:
        memory.error.zero_()
    block_bytes = _BLOCK_BYTES * torch.get_num_threads() if gradient.is_cpu else memory.error.nbytes
    rows, parts = max(1, block_bytes * len(gradient) // memory.error.nbytes), []
    for error, block in zip(memory.error.split(rows), gradient.split(rows), strict=True):
        error.view(block.shape).add_(block)
        parts.append(_product(memory.right, error.T))
    return torch.cat(parts, dim=1)


def _project_and_subtract(memory: _Memory, left: torch.Tensor) -> torch.Tensor:
    """Return this rank's right factor, and subtract the approximation from the error while that is in the cache."""
    right = _product(left.T, memory.error)
    memory.error.addmm_(left, right, alpha=-1)
    return right


def _expand(left: torch.Tensor, right: torch.Tensor, gradient: torch.Tensor) -> None:
    if is_plain_memory(gradient) and gradient.dtype == left.dtype:
        torch.mm(left, right, out=gradient.view(len(gradient), -1))
    else:
        gradient.copy_(_product(left, right).view(gradient.shape))
