"""The control channel and the transport of one host's ranks, through a small segment of shared memory.

The segment has two sides, which are used in turn (see Fence). Each side has one slot for every rank and one for
results. A tensor that is larger than a slot is streamed through in chunks.
"""

from __future__ import annotations

import functools
import math
import mmap
import struct
from collections.abc import Callable, Iterator, Sequence
from ctypes import memmove

import torch

from horovod._core.transport.arithmetic import ReduceOp, combine
from horovod._core.transport.base import ControlChannel, Transport, offsets
from horovod._core.transport.shm.cross_memory import CrossMemory, Read
from horovod._core.transport.shm.fence import Fence
from horovod._core.transport.shm.segment import Segment

_LENGTH = struct.Struct("I")
_CACHE_LINE = 64
# A slot's size, for a host with up to so many ranks. Each chunk costs a fence, and a call of PyTorch for each peer's
# lane, so more ranks want larger slots. Beyond eight, the size of the whole segment sets the limit.
_SLOT_BYTES = (2, 2**19), (8, 2**20), (16, 2**19), (32, 2**18), (math.inf, 2**16)
_SMALLEST_SLOT_BYTES = 2**15
_CROSS_MEMORY_FROM = 2**19  # With fewer bytes for each rank, the system calls cost more than the copy that they save.
_CROSS_MEMORY_CHUNK = 2**20


def _sum_everywhere_bytes(size: int) -> int:
    """The size up to which every rank reduces the whole tensor, because that is cheaper than a second fence."""
    return 2**17 if size == 2 else 2**15


def _slot_sizes(size: int) -> list[int]:
    """The sizes that a slot may have, the fastest first."""
    least = max(_SMALLEST_SLOT_BYTES, _round_up(size * _CACHE_LINE, mmap.PAGESIZE))
    fastest = next(slot for most_ranks, slot in _SLOT_BYTES if size <= most_ranks)
    slots = [max(fastest, least)]
    while slots[-1] // 2 >= least:
        slots.append(slots[-1] // 2)
    return slots


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _header_bytes(size: int) -> int:
    return _round_up(Fence.header_bytes(size), mmap.PAGESIZE)


def segment_sizes(size: int) -> list[int]:
    """The sizes that a segment may have, fastest first. Each side has a slot for every rank, and one for results."""
    return [_header_bytes(size) + 2 * (size + 1) * slot for slot in _slot_sizes(size)]


def _view_slots(
    memory: mmap.mmap, base: int, slot: int, address: int, length: int, dtype: torch.dtype, count: int = 1
) -> list[torch.Tensor]:
    """Return tensors over `length` bytes at `address`, and at the same place in the next `count - 1` slots.

    `base` is the address of `memory`. Each tensor keeps that mapped, since a traceback may hold it after close().
    """
    starts = range(address - base, address - base + count * slot, slot)
    with torch.inference_mode(False):
        return [torch.frombuffer(memory, dtype=dtype, count=length // dtype.itemsize, offset=at) for at in starts]


class SharedMemory(ControlChannel, Transport):
    payload_bytes = 2**12
    has_fixed_order = True

    def __init__(self, segment: Segment) -> None:
        self.rank, self.size = segment.rendezvous.index, segment.rendezvous.size
        self._memory = segment.memory
        self._fence = Fence(segment)
        first = _header_bytes(self.size)
        self._slot = slot = (len(segment.memory) - first) // (2 * (self.size + 1))
        self._sum_everywhere_bytes = min(_sum_everywhere_bytes(self.size), slot)
        self._starts = [
            [first + (side * (self.size + 1) + at) * slot for at in range(self.size + 1)] for side in (0, 1)
        ]
        base = torch.frombuffer(segment.memory, dtype=torch.uint8).data_ptr()
        self._addresses = [[base + start for start in side] for side in self._starts]
        self._views = functools.lru_cache(maxsize=256)(functools.partial(_view_slots, segment.memory, base, slot))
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
        del self._fence, self._views, self._memory  # The last reference unmaps the segment.

    def allreduce(self, source: torch.Tensor, target: torch.Tensor, op: ReduceOp, divisor: float = 1) -> None:
        if source.nbytes > self._sum_everywhere_bytes:
            reduce = self._allreduce_by_halves if self.size == 2 else self._allreduce_by_slices
            reduce(source, target, op, divisor)
            return
        side, length = self._fence.side, source.nbytes
        if length:
            memmove(self._addresses[side][self.rank], source.data_ptr(), length)
            self._fence.cross()
            combine(self._views(self._addresses[side][0], length, source.dtype, self.size), target, op, divisor)

    def _allreduce_by_halves(self, source: torch.Tensor, target: torch.Tensor, op: ReduceOp, divisor: float) -> None:
        """Reduce between two ranks. For each chunk, a rank lends its peer one half, and gets back that half's result.

        The result returns in the slot in which the half was lent. A rank thus writes only where it has just read, so a
        cache line never has to be taken from the other core twice. That makes a step of large tensors 5% quicker than
        _allreduce_by_slices() does, which is why two ranks have a path of their own.
        """
        cross, me, dtype, total = self._fence.cross, self.rank, source.dtype, source.nbytes
        lent, borrowed = self._addresses[me][-1], self._addresses[1 - me][-1]
        reading, writing = source.data_ptr(), target.data_ptr()
        chunks = -(-total // (2 * self._slot))
        half = _round_up(-(-total // (2 * chunks)), _CACHE_LINE)
        # Making all views in one call is several times as fast as making each after a copy has emptied the cache.
        owns = self._pieces(source, half)[me::2]
        results = owns if writing == reading else self._pieces(target, half)[me::2]
        for chunk in range(chunks):
            here, away = (2 * chunk + me) * half, (2 * chunk + 1 - me) * half
            length, lent_length = min(half, total - here), max(0, min(half, total - away))
            memmove(lent, reading + away, lent_length)
            cross()
            if length > 0:
                own, other = owns[chunk], self._views(borrowed, length, dtype)[0]
                combine((other, own) if me else (own, other), results[chunk], op, divisor)
                memmove(borrowed, writing + here, length)
            cross()
            memmove(writing + away, lent, lent_length)

    def _allreduce_by_slices(self, source: torch.Tensor, target: torch.Tensor, op: ReduceOp, divisor: float) -> None:
        """Each rank reduces one lane of each chunk into the slot for results, and sends its peers the other lanes.

        One fence publishes both the next chunk's inputs and the previous chunk's result.
        """
        fence, me, total, reading, writing = self._fence, self.rank, source.nbytes, source.data_ptr(), target.data_ptr()
        chunks = -(-total // (self._lane() * self.size))
        lane = _round_up(-(-total // (chunks * self.size)), _CACHE_LINE)
        start, stop, chunk = me * lane, (me + 1) * lane, lane * self.size
        # Making all views in one call is several times as fast as making each after a copy has emptied the cache.
        own_lanes = iter(self._pieces(source, lane)[me :: self.size])
        finished = 0  # the bytes of result that can be read after the next fence
        for done in range(0, total + chunk, chunk):
            slots, length = self._addresses[fence.side], max(0, min(chunk, total - done))
            memmove(slots[me], reading + done, min(start, length))
            memmove(slots[me] + stop, reading + done + stop, max(0, length - stop))
            fence.cross()
            if start < length:
                own = next(own_lanes)
                (result,) = self._views(self._addresses[fence.side][-1] + start, own.nbytes, own.dtype)
                parts = list(self._views(slots[0] + start, own.nbytes, own.dtype, self.size))
                parts[me] = own
                combine(parts, result, op, divisor)
            memmove(writing, slots[-1], finished)
            writing, finished = writing + finished, length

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
            for mine, piece in zip(
                *(self._pieces(tensor, _CROSS_MEMORY_CHUNK) for tensor in (own, target)), strict=True
            ):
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
                parts = list(self._views(first, piece.nbytes, source.dtype, self.size))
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
