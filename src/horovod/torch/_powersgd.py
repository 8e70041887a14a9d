"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): each gradient matrix travels as two thin factors."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from horovod._core import Communicator, Reduction, broadcast_all, is_plain_memory, refuse_capture
from horovod._counts import whole_count

_LEAST_SAVING = 2  # a matrix is sent uncompressed unless its factors are this many times smaller
_BLOCK_BYTES = 2**18  # the bytes of a matrix that each CPU thread processes at a time, so that they stay in its cache


class _Parameter(Protocol):
    """An object that identifies a parameter, and lives as long as the parameter does."""

    name: str


@dataclasses.dataclass
class _Memory:
    error: torch.Tensor  # error feedback: the part of this rank's gradients that it has not yet sent
    right: torch.Tensor  # the warm start: the last right factor, with its rows normalized


class PowerSGD:
    """One optimizer's compressor. Both factors are reduced, so replicas stay equal whatever each rank's state."""

    __module__ = "horovod.torch.compression"

    def __init__(self, rank: int = 4, start_step: int = 0) -> None:
        """`rank` is the width of the factors. The first `start_step` reductions are exact."""
        self._rank, self._start_step = whole_count(rank, "rank"), whole_count(start_step, "start_step", least=0)
        self._steps = 0
        self._memories: weakref.WeakKeyDictionary[_Parameter, _Memory] = weakref.WeakKeyDictionary()
        self._loaded: dict[str, _Memory] = {}
        self._communicator: weakref.ref[Communicator] | None = None

    def __repr__(self) -> str:
        return f"powersgd(rank={self._rank}, start_step={self._start_step})"

    def __reduce__(self) -> tuple[Any, ...]:
        return PowerSGD, (self._rank, self._start_step), self.state_dict()

    def state_dict(self) -> dict[str, Any]:
        """This rank's unsent errors and warm starts, by parameter name. A checkpoint may leave them out."""
        memories = self._loaded | {parameter.name: memory for parameter, memory in self._memories.items()}
        return {"steps": self._steps, "memories": {name: dict(vars(memory)) for name, memory in memories.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = {
            name: _Memory(each["error"].clone(), each["right"].clone()) for name, each in state["memories"].items()
        }
        self._steps, self._memories = state["steps"], weakref.WeakKeyDictionary()

    __setstate__ = load_state_dict

    def _reduce(
        self,
        communicator: Communicator,
        reduction: Reduction,
        parameters: Sequence[_Parameter],
        gradients: Sequence[torch.Tensor],
        is_joined: bool,
    ) -> None:
        refuse_capture("PowerSGD, which keeps state on the host,", "Use Compression.bf16, or no compression.")
        if self._communicator is None or self._communicator() is not communicator:
            self._forget_errors()  # they may hold steps that an elastic reset has undone
            self._communicator = weakref.ref(communicator)
        is_due = self._is_due(communicator)
        pairs = [
            pair for pair in zip(parameters, gradients, strict=True) if is_due and self._is_worth_compressing(pair[1])
        ]
        whole = [gradient for gradient in gradients if not (is_due and self._is_worth_compressing(gradient))]
        matrices, memories = [each for _, each in pairs], [self._memory_of(*pair) for pair in pairs]

        # The factors are made transposed, since the thin products then run faster.
        lefts = [_add_and_project(memory, matrix, is_joined) for memory, matrix in zip(memories, matrices, strict=True)]
        reduction.allreduce(communicator, sent := [*lefts, *whole], sent)
        if not matrices:
            return
        lefts = [torch.linalg.qr(left.T).Q.contiguous() for left in lefts]
        rights = [_project_and_subtract(memory, left) for memory, left in zip(memories, lefts, strict=True)]
        reduction.allreduce(communicator, rights, rights)
        # The last bits of a QR depend on the number of threads, which can differ between hosts.
        broadcast_all(communicator, lefts, 0)

        for matrix, left, right in zip(matrices, lefts, rights, strict=True):
            _expand(left, right, matrix)
        # After an overflow the step is skipped, and the errors carry a loss scale that is about to change.
        is_finite = torch.stack([each.isfinite().all() for each in (*rights, *whole)]).all()
        for memory, right in zip(memories, rights, strict=True):
            lengths = torch.linalg.vector_norm(right, dim=1, keepdim=True)
            memory.right = torch.where(is_finite & (lengths > 0) & lengths.isfinite(), right / lengths, memory.right)
            if not is_finite.is_cpu:  # a mask costs less than a wait for the GPU
                memory.error.masked_fill_(~is_finite, 0)
        if is_finite.is_cpu and not is_finite:
            self._forget_errors()

    def _is_due(self, communicator: Communicator) -> bool:
        if self._start_step:  # a new elastic worker, or a rank that loaded no checkpoint, has counted fewer steps
            self._steps = max(communicator.allgather_object(self._steps))
        self._steps += 1
        return self._steps > self._start_step

    def _is_worth_compressing(self, gradient: torch.Tensor) -> bool:
        if gradient.ndim < 2 or not gradient.is_floating_point() or not gradient.numel():
            return False
        return _LEAST_SAVING * self._rank * (len(gradient) + gradient.numel() // len(gradient)) <= gradient.numel()

    def _memory_of(self, parameter: _Parameter, gradient: torch.Tensor) -> _Memory:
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

    def _forget_errors(self) -> None:
        for memory in self._memories.values():
            memory.error.zero_()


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
