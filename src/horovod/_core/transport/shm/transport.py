"""The control channel and the transport of one host's ranks, through a small segment of shared memory.

The segment has two sides, which are used in turn (see Fence). Each side has one slot for every rank and one for
results. A tensor that is larger than a slot is streamed through in chunks.
"""

from __future__ import annotations

import functools
import mmap
import struct
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_char, memmove

import torch

from horovod._core.transport.arithmetic import ReduceOp, combine
from horovod._core.transport.base import ControlChannel, Transport, offsets
from horovod._core.transport.shm.cross_memory import CrossMemory, Read
from horovod._core.transport.shm.fence import Fence
from horovod._core.transport.shm.segment import Segment

_LENGTH = struct.Struct("I")
_CACHE_LINE = 64
_PAIR_SLOT_BYTES = 2**19
_CACHE_VIEWS_UP_TO = 2**21
_SWAP_SUMS_FROM = 2**22
_CHEAP_SUMS = ((ReduceOp.Sum, 1, torch.float32), (ReduceOp.Sum, 1, torch.float64))  # the op, the divisor and the dtype
_CROSS_MEMORY_FROM = 2**19  # With fewer bytes for each rank, the system calls cost more than the copy that they save.
_CROSS_MEMORY_CHUNK = 2**20
_Slot = c_char * _PAIR_SLOT_BYTES


def _sum_everywhere_bytes(size: int) -> int:
    """The size up to which every rank reduces the whole tensor, because that is cheaper than a second fence."""
    return 2**17 if size == 2 else 2**15


def _slot_bytes(size: int) -> int:
    """The size of a slot. It fits in a core's cache, and keeps the segment under Docker's default of 64 MB."""
    if size == 2:
        return _PAIR_SLOT_BYTES
    return max(2**18 if size <= 32 else 2**16, _round_up(size * _CACHE_LINE, mmap.PAGESIZE))


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


@functools.lru_cache(maxsize=256)
def _cached_views(address: int, length: int, dtype: torch.dtype, count: int = 1, stride: int = 0) -> list[torch.Tensor]:
    """Return tensors over `count` runs of `length` bytes, `stride` bytes apart. They do not own that memory."""
    elements = length // dtype.itemsize
    with torch.inference_mode(False):
        return [
            torch.frombuffer(_Slot.from_address(address + at * stride), dtype=dtype, count=elements)
            for at in range(count)
        ]


def segment_bytes(size: int) -> int:
    """Each of the two sides has a slot for every rank, and one for results."""
    return _round_up(Fence.header_bytes(size), mmap.PAGESIZE) + 2 * (size + 1) * _slot_bytes(size)


class SharedMemory(ControlChannel, Transport):
    payload_bytes = 2**12
    has_fixed_order = True

    def __init__(self, segment: Segment) -> None:
        self.rank, self.size = segment.rendezvous.index, segment.rendezvous.size
        self._memory = segment.memory
        self._fence = Fence(segment)
        self._slot = slot = _slot_bytes(self.size)
        first = _round_up(Fence.header_bytes(self.size), mmap.PAGESIZE)
        self._starts = [
            [first + (side * (self.size + 1) + at) * slot for at in range(self.size + 1)] for side in (0, 1)
        ]
        with torch.inference_mode(False):
            self._bytes = torch.frombuffer(segment.memory, dtype=torch.uint8)
        self._addresses = [[self._bytes.data_ptr() + start for start in side] for side in self._starts]
        self._peers = [peer for peer in range(self.size) if peer != self.rank]
        self._cross_memory = CrossMemory(self.rank) if self.size == 2 else None

    def exchange(self, message: bytes, may_listen: bool = False) -> list[bytes]:
        memory, room = self._memory, self._slot - _LENGTH.size
        starts = self._starts[self._fence.side]
        start = starts[self.rank]
        framed = _LENGTH.pack(len(message)) + message[:room]
        memory[start : start + len(framed)] = framed
        self._fence.cross()
        messages = [message] * self.size
        for peer in self._peers:
            start = starts[peer]
            (length,) = _LENGTH.unpack_from(memory, start)
            if length > room:
                return self._exchange_long(message, starts)
            messages[peer] = memory[start + 4 : start + 4 + length]
        return messages if len(message) <= room else self._exchange_long(message, starts)

    def _exchange_long(self, message: bytes, starts: list[int]) -> list[bytes]:
        lengths = [_LENGTH.unpack_from(self._memory, start)[0] for start in starts[: self.size]]
        joined = bytearray(sum(lengths))
        source, target = (torch.frombuffer(data, dtype=torch.uint8) for data in (bytearray(message), joined))
        self.allgather(source, target, lengths)
        return [bytes(joined[start : start + length]) for start, length in zip(offsets(lengths), lengths, strict=False)]

    def listen(self) -> None:
        self._fence.listen()

    def wake(self) -> None:
        self._fence.wake()

    def close(self) -> None:
        self._fence.close()
        del self._fence, self._bytes, self._memory  # the last reference unmaps the segment

    def allreduce(self, source: torch.Tensor, target: torch.Tensor, op: ReduceOp, divisor: float = 1) -> None:
        if source.nbytes > _sum_everywhere_bytes(self.size):
            if self.size != 2:
                self._allreduce_by_slices(source, target, op, divisor)
            elif source.nbytes >= _SWAP_SUMS_FROM and (op, divisor, source.dtype) in _CHEAP_SUMS:
                self._sum_by_swapping(source, target)
            else:
                self._allreduce_by_halves(source, target, op, divisor)
            return
        side, length = self._fence.side, source.nbytes
        if length:
            memmove(self._addresses[side][self.rank], source.data_ptr(), length)
            self._fence.cross()
            combine(
                _cached_views(self._addresses[side][0], length, source.dtype, self.size, self._slot),
                target,
                op,
                divisor,
            )

    def _allreduce_by_halves(self, source: torch.Tensor, target: torch.Tensor, op: ReduceOp, divisor: float) -> None:
        """Reduce between two ranks. For each chunk, a rank lends its peer one half, and gets back that half's result.

        The result returns in the slot in which the half was lent. A rank thus writes only where it has just read, so a
        cache line never has to be taken from the other core twice.
        """
        cross, me, dtype, total = self._fence.cross, self.rank, source.dtype, source.nbytes
        lent, borrowed = self._addresses[me][-1], self._addresses[1 - me][-1]
        reading, writing = source.data_ptr(), target.data_ptr()
        chunks = -(-total // (2 * self._slot))
        half = _round_up(-(-total // (2 * chunks)), _CACHE_LINE)
        owns = self._own_halves(source, half)
        results = owns if writing == reading else self._own_halves(target, half)
        for chunk in range(chunks):
            here, away = (2 * chunk + me) * half, (2 * chunk + 1 - me) * half
            length, lent_length = min(half, total - here), max(0, min(half, total - away))
            memmove(lent, reading + away, lent_length)
            cross()
            if length > 0:
                own, other = owns[chunk], _cached_views(borrowed, length, dtype)[0]
                combine((other, own) if me else (own, other), results[chunk], op, divisor)
                memmove(borrowed, writing + here, length)
            cross()
            memmove(writing + away, lent, lent_length)

    def _own_halves(self, flat: torch.Tensor, half: int) -> Sequence[torch.Tensor]:
        """Return this rank's half of each chunk.

        The addresses of the caller's tensors recur, so their views are cached too. A large tensor's are not, because
        many cached views would scatter small blocks over the heap and raise its peak. They are all made in one call,
        which is several times as fast as making each one after a copy has emptied the cache.
        """
        address, total = flat.data_ptr(), flat.nbytes
        if total > _CACHE_VIEWS_UP_TO:
            return self._pieces(flat, half)[self.rank :: 2]
        starts = range(self.rank * half, total, 2 * half)
        return [_cached_views(address + start, min(half, total - start), flat.dtype)[0] for start in starts]

    def _sum_by_swapping(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """Add between two ranks, which swap whole chunks and both add them.

        That is twice the additions of _allreduce_by_halves() and half the copies, so it pays only for a cheap addition.
        """
        owns = self._pieces(source, self._slot)
        results = owns if target.data_ptr() == source.data_ptr() else self._pieces(target, self._slot)
        for done, slot in self._swap_chunks(source.data_ptr(), source.nbytes, source.nbytes):
            own, result = owns[done // self._slot], results[done // self._slot]
            (other,) = _cached_views(slot, own.nbytes, own.dtype)
            combine((other, own) if self.rank else (own, other), result, ReduceOp.Sum)

    def _allreduce_by_slices(self, source: torch.Tensor, target: torch.Tensor, op: ReduceOp, divisor: float) -> None:
        """Reduce between more ranks. Each rank reduces its slice of a chunk into the slot for results.

        One fence publishes both the next chunk's inputs and the previous chunk's result.
        """
        fence, total, reading, writing = self._fence, source.nbytes, source.data_ptr(), target.data_ptr()
        finished = 0  # the bytes of result that can be read after the next fence
        for done in range(0, total + self._slot, self._slot):
            side, length = fence.side, max(0, min(self._slot, total - done))
            memmove(self._addresses[side][self.rank], reading + done, length)
            fence.cross()
            memmove(writing, self._addresses[side][-1], finished)
            writing += finished
            finished = length
            width = _round_up(-(-length // self.size), _CACHE_LINE)
            start, stop = self.rank * width, min(length, (self.rank + 1) * width)
            if start < stop:
                (result,) = _cached_views(self._addresses[side ^ 1][-1] + start, stop - start, source.dtype)
                parts = _cached_views(
                    self._addresses[side][0] + start, stop - start, source.dtype, self.size, self._slot
                )
                combine(parts, result, op, divisor)

    def broadcast(self, data: torch.Tensor, root: int) -> None:
        fence, address, total = self._fence, data.data_ptr(), data.nbytes
        for done in range(0, total, self._slot):
            slot, length = self._addresses[fence.side][root], min(self._slot, total - done)
            if self.rank == root:
                memmove(slot, address + done, length)
            fence.cross()
            if self.rank != root:
                memmove(address + done, slot, length)

    def allgather(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int]) -> None:
        lengths = [count * source.itemsize for count in counts]
        starts, reading, writing = offsets(lengths), source.data_ptr(), target.data_ptr()
        in_place = self.rank if reading == writing + starts[self.rank] else None

        def read_from_peer(read: Read) -> None:
            read(writing + starts[1 - self.rank], 0, lengths[1 - self.rank])
            if in_place is None:
                memmove(writing + starts[self.rank], reading, lengths[self.rank])

        if self._try_cross_memory(reading, lengths, read_from_peer):
            return
        for done in range(0, max(lengths), self._slot):
            slots = self._addresses[self._fence.side]
            memmove(slots[self.rank], reading + done, max(0, min(self._slot, lengths[self.rank] - done)))
            self._fence.cross()
            for rank, length in enumerate(lengths):
                if done < length and rank != in_place:
                    memmove(writing + starts[rank] + done, slots[rank], min(self._slot, length - done))

    def alltoall(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[Sequence[int]]) -> None:
        me, item, lane = self.rank, source.itemsize, self._lane()
        outgoing, incoming = [count * item for count in counts[me]], [row[me] * item for row in counts]
        reading = [source.data_ptr() + start for start in offsets(outgoing)]
        writing = [target.data_ptr() + start for start in offsets(incoming)]
        memmove(writing[me], reading[me], outgoing[me])
        if self.size == 2 and min(outgoing[1 - me], incoming[1 - me]) > self._slot:
            for done, slot in self._swap_chunks(reading[1 - me], outgoing[1 - me], incoming[1 - me]):
                memmove(writing[1 - me] + done, slot, max(0, min(self._slot, incoming[1 - me] - done)))
            return
        for done in range(0, max(map(max, counts)) * item, lane):
            slots = self._addresses[self._send_lanes(reading, outgoing, done)]
            for peer in self._peers:
                if done < incoming[peer]:
                    memmove(writing[peer] + done, slots[peer] + me * lane, min(lane, incoming[peer] - done))

    def _swap_chunks(self, reading: int, outgoing: int, incoming: int) -> Iterator[tuple[int, int]]:
        """Trade bytes between two ranks, and yield the offset and the address of each chunk that the peer sends.

        As in _allreduce_by_halves(), a rank writes where it has just read.
        """
        cross, slot = self._fence.cross, self._slot
        own, other = self._addresses[self.rank][-1], self._addresses[1 - self.rank][-1]
        for done in range(0, max(outgoing, incoming), slot):
            memmove(own, reading + done, max(0, min(slot, outgoing - done)))
            cross()
            yield done, other
            own, other = other, own
        cross()  # The next collective may write to the slot that the peer is still reading.

    def reducescatter(
        self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int], op: ReduceOp, divisor: float = 1
    ) -> None:
        me, lane = self.rank, self._lane()
        outgoing = [count * source.itemsize for count in counts]
        reading = [source.data_ptr() + start for start in offsets(outgoing)]
        own = source.narrow(0, offsets(counts)[me], counts[me])

        def read_from_peer(read: Read) -> None:
            offset = reading[me] - reading[0]
            for mine, piece in zip(*(self._pieces(each, _CROSS_MEMORY_CHUNK) for each in (own, target)), strict=True):
                read(piece.data_ptr(), offset, piece.nbytes)
                combine((piece, mine) if me else (mine, piece), piece, op, divisor)
                offset += piece.nbytes

        if self._try_cross_memory(reading[0], outgoing, read_from_peer):
            return
        pieces = zip(self._pieces(own, lane), self._pieces(target, lane), strict=True)
        for done in range(0, max(outgoing), lane):
            side = self._send_lanes(reading, outgoing, done)
            if done < outgoing[me]:
                mine, piece = next(pieces)
                first = self._addresses[side][0] + me * lane
                parts = list(_cached_views(first, piece.nbytes, source.dtype, self.size, self._slot))
                parts[me] = mine
                combine(parts, piece, op, divisor)

    def _try_cross_memory(self, address: int, lengths: list[int], collective: Callable[[Read], None]) -> bool:
        """Run a collective with one copy if that pays, and say whether it is done. See [Note: Cross-memory reads]."""
        cross_memory = self._cross_memory
        if cross_memory is None or not cross_memory.is_usable or max(lengths) < _CROSS_MEMORY_FROM:
            return False
        return cross_memory.attempt(self.exchange, address, collective)

    def _lane(self) -> int:
        """The size of a lane, the part of a rank's slot that is meant for one peer."""
        return self._slot // self.size // _CACHE_LINE * _CACHE_LINE

    def _send_lanes(self, addresses: list[int], lengths: list[int], done: int) -> int:
        """Put each peer's next bytes into its lane of this rank's slot, cross the fence, and return the side used."""
        side, lane = self._fence.side, self._lane()
        slot = self._addresses[side][self.rank]
        for peer in self._peers:
            if done < lengths[peer]:
                memmove(slot + peer * lane, addresses[peer] + done, min(lane, lengths[peer] - done))
        self._fence.cross()
        return side

    @staticmethod
    def _pieces(flat: torch.Tensor, length: int) -> Sequence[torch.Tensor]:
        if flat.nbytes > length:
            return flat.data.split(length // flat.itemsize)  # As with memmove, autograd does not see these writes.
        return (flat,) if flat.nbytes else ()
