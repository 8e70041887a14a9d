"""Summing a bucket between hosts in quantized form.

[Note: Quantized sums]
The ranks of a host first add their values exactly. Each host then owns one part of that sum. It receives the other
hosts' parts in quantized form, adds them to its own in float32, and sends the quantized result to all. So a host sends
less than twice the quantized size however many hosts there are, no value is quantized more than twice, and every rank
decodes the same bytes. Both rounding errors stay in the remainder of the rank that made them.

On the CPU a bucket goes in pieces that fit in the cache, and one piece is encoded while others cross the link.
"""

from __future__ import annotations

import torch

from horovod._core import HostLevels, Work, even_shares
from horovod.torch._compressors.blocks import BlockFormat

_PIECE_LENGTH = 2**17  # values for each host


class _Piece:
    """Some whole units of a bucket, which go through both exchanges together."""

    def __init__(self, levels: HostLevels, blocks: BlockFormat, values: torch.Tensor, scratch: torch.Tensor) -> None:
        self._levels, self._blocks, self._scratch, self._host = levels, blocks, scratch, levels.host
        units = even_shares(len(values) // blocks.unit_length, levels.hosts)
        self._lengths = [count * blocks.unit_length for count in units]
        self._sizes = [count * blocks.unit_bytes for count in units]
        self._parts = values.split(self._lengths)
        self._work: Work

    def _new_message(self, size: int) -> torch.Tensor:
        return self._scratch.new_empty(size, dtype=torch.uint8)

    def send_parts(self) -> None:
        outgoing = [size * (host != self._host) for host, size in enumerate(self._sizes)]
        incoming = [self._sizes[self._host] * (host != self._host) for host in range(len(self._sizes))]
        self._sent, received = self._new_message(sum(outgoing)), self._new_message(sum(incoming))
        for part, message in zip(self._parts, self._sent.split(outgoing), strict=True):
            if len(message):
                self._blocks.encode(part, message, self._scratch)
        self._received = received.split(incoming)
        self._work = self._levels.start_alltoall(self._sent, received, outgoing, incoming)

    def send_sum(self) -> None:
        self._work.wait()
        own, self._sent = self._parts[self._host], self._new_message(self._sizes[self._host])
        for message in filter(len, self._received):
            self._blocks.add(message, own, self._scratch)
        if len(own):
            self._blocks.encode(own, self._sent, self._scratch)
        received = self._new_message(sum(self._sizes))
        self._received = received.split(self._sizes)
        self._work = self._levels.start_allgather(self._sent, received, self._sizes)

    def decode(self, result: torch.Tensor, factor: float) -> list[torch.Tensor]:
        """Return the scales."""
        self._work.wait()
        pairs = zip(self._received, result.split(self._lengths), strict=True)
        return [self._blocks.decode(message, part, factor).view(-1) for message, part in pairs if len(part)]


def sum_quantized(
    levels: HostLevels, blocks: BlockFormat, values: torch.Tensor, factor: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the sum over all ranks times `factor`, and whether it is not finite. `values` become the remainder."""
    result = torch.empty_like(values)
    lane = levels.sum_inside_host(values, blocks.unit_length)
    own_values, own_result = values[lane], result[lane]
    # Every rank makes the same number of exchanges, whatever the length of its lane.
    count = -(-len(values) // (_PIECE_LENGTH * levels.hosts)) if values.is_cpu else 1
    lengths = [units * blocks.unit_length for units in even_shares(len(own_values) // blocks.unit_length, count or 1)]
    scratch = values.new_empty(lengths[0] // levels.hosts + blocks.unit_length)
    pieces = [_Piece(levels, blocks, part, scratch) for part in own_values.split(lengths)]
    for piece in pieces:
        piece.send_parts()
    for piece in pieces:
        piece.send_sum()
    scales = [values.new_zeros(1)]
    for piece, part in zip(pieces, own_result.split(lengths), strict=True):
        scales += piece.decode(part, factor)
    levels.share_inside_host(result, blocks.unit_length)
    # A rank that has decoded all blocks can tell from their scales, which is far quicker.
    evidence = torch.cat(scales) if len(own_values) == len(values) else result
    return result, ~evidence.sum().isfinite()
