"""Digests of tensors, which show whether their bits differ between ranks, and which never wait for a GPU.

On the CPU a digest is an XXH3 hash. On a GPU it is an integer sum of the elements' bits, each weighted by its position,
which is copied to the host in the background and compared at the next check.
"""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import xxhash

from horovod._control import grouped
from horovod._core.transport import HostCopy, is_plain_memory
from horovod._torch_private import norms_of

_BATCH_ELEMENTS = 2**22  # It bounds the temporary memory on a GPU, which is about 30 bytes for each.
_MIXER = 0x2545F4914F6CDD1D
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def is_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether it is a dense tensor with values of its own, which a digest needs."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not tensor.is_meta


class Digests:
    """The digest and the norm of each of some dense tensors, which must be detached from autograd.

    The tensors may change as soon as the constructor returns. The norm is only there to show a NaN or an infinity.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.digests, self.norms = [0] * len(tensors), [0.0] * len(tensors)
        self._copies: list[tuple[list[int], HostCopy, list[Any]]] = []
        tensors = [torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor for tensor in tensors]
        kinds = grouped(((tensor.device, tensor.dtype), at) for at, tensor in enumerate(tensors) if tensor.numel())
        for (_, dtype), places in kinds.items():
            group = [tensors[at] for at in places]
            if is_on_host(group[0]):
                for at, tensor in zip(places, group, strict=True):
                    self.digests[at] = hash_tensor(tensor)
            else:
                for batch in _batches(places, group):
                    sums = _weighted_sums([piece for _, piece in batch])
                    self._copies.append(([at for at, _ in batch], HostCopy(sums), self.digests))
            if dtype in _FLOATS:
                norms = torch.stack(list(norms_of(group, torch.promote_types(dtype, torch.float32))))
                self._copies.append((places, HostCopy(norms), self.norms))

    def have_arrived(self) -> bool:
        """Whether `digests` and `norms` are complete."""
        while self._copies and (values := self._copies[0][1].values()) is not None:
            places, _, results = self._copies.pop(0)
            for at, value in zip(places, values, strict=True):
                # A large tensor comes in several pieces, whose order must count too.
                results[at] = value if isinstance(value, float) else (results[at] * _MIXER + value) % 2**64
        return not self._copies

    def are_finite(self) -> bool:
        return all(map(math.isfinite, self.norms))


def hash_tensor(tensor: torch.Tensor) -> int:
    """A hash of a dense tensor's values in their logical order. It waits for a tensor that is on a GPU."""
    if not tensor.is_cpu or not is_plain_memory(tensor):
        tensor = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return xxhash.xxh3_64_intdigest((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def _batches(places: list[int], tensors: list[torch.Tensor]) -> Iterator[list[tuple[int, torch.Tensor]]]:
    """Cut the tensors into flat pieces, and group those so that small tensors share their kernels."""
    batch: list[tuple[int, torch.Tensor]] = []
    elements = 0
    for at, tensor in zip(places, tensors, strict=True):
        flat = tensor.reshape(-1)
        for piece in flat.split(_BATCH_ELEMENTS) if flat.numel() > _BATCH_ELEMENTS else [flat]:
            if elements + piece.numel() > _BATCH_ELEMENTS:
                yield batch
                batch, elements = [], 0
            batch.append((at, piece))
            elements += piece.numel()
    yield batch


def _weighted_sums(pieces: list[torch.Tensor]) -> torch.Tensor:
    """For each piece, the sum modulo 2**64 of its elements' bits, each times an odd number that depends on its place.

    Integer sums do not depend on the order of addition, and an odd factor makes any change in one element show.
    """
    flat = torch.cat(pieces)
    terms = torch.arange(1, flat.numel() + 1, dtype=torch.int64, device=flat.device).mul_(_MIXER)
    terms.bitwise_xor_(terms >> 29).bitwise_or_(1).mul_(flat.view(_INTEGERS[flat.element_size()]))
    lasts = [end - 1 for end in itertools.accumulate(piece.numel() for piece in pieces)]
    index = torch.tensor(lasts, device="cpu", pin_memory=not flat.is_cpu).to(flat.device, non_blocking=True)
    totals = terms.cumsum_(0).index_select(0, index)
    return totals.diff(prepend=totals.new_zeros(1))
