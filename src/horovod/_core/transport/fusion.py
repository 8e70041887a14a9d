"""Tensor fusion: turning a list of tensors of any layout into the few flat ones that a transport takes.

[Note: Fusion]
A large tensor is sent where it lies. Small tensors of one dtype form a fusion group: they are copied end to end into a
reused fusion buffer, sent in one call, and copied back. The groups depend only on sizes and dtypes, so they are the
same on every rank and in every run.
"""

from __future__ import annotations

import array
import bisect
import contextlib
import ctypes
import functools
import itertools
import mmap
import operator
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from horovod._core.transport.base import Transport
from horovod._torch_private import copy_each

Move = Callable[[torch.Tensor, torch.Tensor], None]
_dtype_of = operator.attrgetter("dtype")

_MOST_TENSORS = 1024  # IOV_MAX, the most buffers that one preadv or pwritev takes

_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC

_libc = ctypes.CDLL(None)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COPIED_AS_THEY_ARE = {
    *_INTEGERS.values(),
    torch.uint8,
    torch.bool,
    torch.half,
    torch.bfloat16,
    torch.float,
    torch.double,
}


def create_memory_file(name: str) -> int:
    """os.memfd_create(), which conda's builds of Python lack."""
    descriptor: int = _libc.memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError("memfd_create() failed")
    return descriptor


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether the bytes behind a tensor are its values, in order. Conjugation and negation can be lazy."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def flatten(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor if is_plain_memory(tensor) else tensor.clone(memory_format=torch.contiguous_format)).view(-1)


def move_one(move: Move, source: torch.Tensor, target: torch.Tensor) -> None:
    """Run a collective that needs flat tensors on one of any layout."""
    if is_plain_memory(target):
        flat = target if target.ndim == 1 else target.view(-1)
        move(flat if source is target else flatten(source), flat)
    else:
        copy = source.clone(memory_format=torch.contiguous_format)
        move(copy.view(-1), copy.view(-1))
        target.copy_(copy)


class PlainTensors(list[torch.Tensor]):
    """Tensors that are known to be plain memory, with their dtypes and sizes, so that fusion need not ask each one."""

    def __init__(
        self, tensors: Sequence[torch.Tensor], dtypes: tuple[torch.dtype, ...], counts: tuple[int, ...], nbytes: int
    ) -> None:
        super().__init__(tensors)
        self.kinds, self.nbytes = (dtypes, counts), nbytes


class Fuser:
    """Applies [Note: Fusion] for one process set. It keeps the buffers, and the groups of recent lists of tensors."""

    def __init__(self) -> None:
        self._buffer_for = functools.cache(FusionBuffer)
        self._transfers_for = functools.lru_cache(maxsize=256)(functools.partial(_plan_transfers, self._buffer_for))

    def move_all(
        self,
        transport: Transport,
        move: Move,
        sources: Sequence[torch.Tensor],
        targets: Sequence[torch.Tensor],
        move_each: Callable[[list[torch.Tensor]], None] | None = None,
    ) -> None:
        """Call `move(source, target)`, a collective on flat tensors, so as to cover these tensors of one device.

        `move_each`, if given, takes all the large tensors of one dtype in one call, and works in place.
        """
        if len(sources) == 1:
            move_one(move, sources[0], targets[0])
            return
        # The key has sizes and not shapes, because creating many shape objects would trigger the garbage collector.
        known = sources.kinds if isinstance(sources, PlainTensors) else None
        kinds = known or (tuple(map(_dtype_of, sources)), tuple(map(torch.Tensor.numel, sources)))
        transfers = self._transfers_for(*kinds, sources[0].device, transport.fuse_below, transport.fuse_bytes)
        # Bind all groups first, because a transfer pushes the tensors' metadata out of the CPU's cache.
        for pick, group in transfers:
            if group is not None:
                group.bind(pick(sources), is_plain=known is not None)
        if move_each is not None:
            _move_together(move_each, [(pick(sources), pick(targets)) for pick, group in transfers if group is None])
        for pick, group in transfers:
            if group is None:
                if move_each is None:
                    move_one(move, pick(sources), pick(targets))
                continue
            group.pack(pick(sources))
            move(group.flat, group.flat)
            if targets is not sources:
                group.bind(pick(targets))
            group.unpack(pick(targets))

    def move_batch(
        self, transport: Transport, move: Move, sources: Sequence[torch.Tensor], targets: Sequence[torch.Tensor]
    ) -> None:
        """Act like move_all() for small tensors of one dtype, but cache nothing, since their list may never recur."""
        dtype, counts = sources[0].dtype, list(map(torch.Tensor.numel, sources))
        buffer, room = self._buffer_for(sources[0].device, transport.fuse_bytes), transport.fuse_bytes // dtype.itemsize
        before, start = [0, *itertools.accumulate(counts)], 0
        while start < len(counts):
            stop = min(bisect.bisect(before, before[start] + room) - 1, start + _MOST_TENSORS)
            group = FusionGroup(buffer, dtype, counts[start:stop])
            inputs, outputs = sources[start:stop], targets[start:stop]
            group.bind(inputs)
            group.pack(inputs)
            move(group.flat, group.flat)
            if any(map(operator.is_not, inputs, outputs)):
                group.bind(outputs)
            group.unpack(outputs)
            start = stop


def _move_together(
    move_each: Callable[[list[torch.Tensor]], None], pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]
) -> None:
    """Call `move_each` once for each dtype.

    Every rank must make the same calls, so a tensor that is not contiguous is copied and stays in its call.
    """
    for dtype in dict.fromkeys(source.dtype for source, _ in pairs):
        alike = [(source, target) for source, target in pairs if source.dtype == dtype and source.numel()]
        flats = [
            (target if source is target else target.copy_(source)).view(-1)
            if is_plain_memory(target)
            else source.clone(memory_format=torch.contiguous_format).view(-1)
            for source, target in alike
        ]
        if flats:
            move_each(flats)
        for flat, (_, target) in zip(flats, alike, strict=True):
            if not is_plain_memory(target):
                target.copy_(flat.view(target.shape))


def _plan_transfers(
    buffer_for: Callable[[torch.device, int], FusionBuffer],
    dtypes: tuple[torch.dtype, ...],
    counts: tuple[int, ...],
    device: torch.device,
    fuse_below: int,
    fuse_bytes: int,
) -> list[tuple[Callable[[Sequence[torch.Tensor]], Any], FusionGroup | None]]:
    """Return a pair for each transfer: a function that picks its tensors from the list, and their fusion group.

    A tensor that is sent alone has no group, and its function returns just that tensor.
    """
    batches: list[list[int]] = []
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    for position, dtype in enumerate(dtypes):
        length = counts[position] * dtype.itemsize
        if length >= fuse_below:
            batches.append([position])
            continue
        positions, used = filling.get(dtype, (None, 0))
        if positions is None or used + length > fuse_bytes or len(positions) == _MOST_TENSORS:
            positions, used = [], 0
            batches.append(positions)
        positions.append(position)
        filling[dtype] = positions, used + length

    def group_for(positions: list[int]) -> FusionGroup:
        return FusionGroup(
            buffer_for(device, fuse_bytes), dtypes[positions[0]], [counts[position] for position in positions]
        )

    with torch.inference_mode(False):
        return [
            (operator.itemgetter(*positions), group_for(positions) if len(positions) > 1 else None)
            for positions in batches
        ]


class FusionBuffer:
    """The reused memory of fusion groups. On the CPU it is also a memfd, which one system call can fill or empty.

    For small tensors that takes a third of the time of PyTorch's copies, which are dispatched one by one.
    """

    def __init__(self, device: torch.device, length: int) -> None:
        self.descriptor: int | None = None
        self.bytes = torch.empty(length, dtype=torch.uint8, device=device)
        with contextlib.suppress(AttributeError, OSError):  # Without a memfd, PyTorch's copies are used.
            if device.type == "cpu":
                self._back_with_file(length)

    def _back_with_file(self, length: int) -> None:
        for call in (_libc.preadv, _libc.pwritev):
            call.argtypes, call.restype = [ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_long], ctypes.c_long
        descriptor = create_memory_file("roundel-fusion")
        weakref.finalize(self, os.close, descriptor)
        os.posix_fallocate(descriptor, 0, length)
        self.bytes = torch.frombuffer(mmap.mmap(descriptor, length), dtype=torch.uint8)
        self.descriptor = descriptor


class FusionGroup:
    """A run of tensors with one dtype and fixed sizes, laid end to end at the start of a fusion buffer."""

    def __init__(self, buffer: FusionBuffer, dtype: torch.dtype, counts: Sequence[int]) -> None:
        self.flat = buffer.bytes.view(dtype)[: sum(counts)]
        self._buffer, self._counts = buffer, list(counts)
        # The array holds one struct iovec, an address and a length, for each tensor.
        self._iovecs = array.array("L", [0, 0]) * len(counts)
        item = dtype.itemsize
        self._iovecs[1::2] = array.array("L", [count * item for count in counts])
        self._is_bound = False
        self._shapes: list[torch.Size] = []
        self._views: list[torch.Tensor] = []

    def pack(self, tensors: Sequence[torch.Tensor]) -> None:
        if not (self._is_bound and self._copy_with(_libc.pwritev)):
            _copy(self._views_like(tensors), tensors)

    def unpack(self, tensors: Sequence[torch.Tensor]) -> None:
        if not (self._is_bound and self._copy_with(_libc.preadv)):
            _copy(tensors, self._views_like(tensors))

    def _views_like(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if (shapes := [tensor.shape for tensor in tensors]) != self._shapes:
            with torch.inference_mode(False):
                self._views = list(map(torch.Tensor.view, self.flat.split(self._counts), shapes))
            self._shapes = shapes
        return self._views

    def bind(self, tensors: Sequence[torch.Tensor], is_plain: bool = False) -> None:
        """Record the addresses of the tensors that the next pack() or unpack() will be given."""
        self._is_bound = (
            self._buffer.descriptor is not None
            and not self.flat.is_complex()  # conjugation and negation can be lazy
            and (is_plain or all(map(torch.Tensor.is_contiguous, tensors)))
            and (is_plain or not any(map(torch.Tensor.is_neg, tensors)))
        )
        if self._is_bound:
            self._iovecs[::2] = array.array("L", map(torch.Tensor.data_ptr, tensors))

    def _copy_with(self, call: ctypes._NamedFuncPointer) -> bool:
        return bool(
            call(self._buffer.descriptor, self._iovecs.buffer_info()[0], len(self._counts), 0) == self.flat.nbytes
        )


def _copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """The multi-tensor copy has no CUDA kernel for some dtypes, such as uint32 and float8. Those go as integers."""
    if (dtype := targets[0].dtype).is_complex or any(map(torch.Tensor.is_neg, targets)):
        # The multi-tensor copy cannot write through a lazy conjugation or negation.
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
        return
    if dtype not in _COPIED_AS_THEY_ARE:
        targets, sources = ([tensor.view(_INTEGERS[dtype.itemsize]) for tensor in side] for side in (targets, sources))
    copy_each(targets, sources)
