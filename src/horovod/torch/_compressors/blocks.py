"""Turning float32 values into 8-bit or 4-bit integers with one scale for each block, and back.

A message has the integers of all its blocks, and then their scales in bfloat16. A unit is what fills whole bytes: one
block of 8-bit values, or two of 4-bit values, of which each byte holds one value of each.
"""

from __future__ import annotations

import torch

_SMALLEST_SCALE = 1e-36  # Its inverse is finite. Smaller values wait in the remainder.
_ROUND_UP = 1 + 2**-7  # A scale that bfloat16 rounded down would push the largest value out of range.


class BlockFormat:
    def __init__(self, bits: int, block_length: int) -> None:
        self._largest, self._blocks_in_unit, self._block_length = 2 ** (bits - 1) - 1, 8 // bits, block_length
        self.unit_length = self._blocks_in_unit * block_length
        self.unit_bytes = block_length + self._blocks_in_unit * torch.bfloat16.itemsize

    def encode(self, values: torch.Tensor, message: torch.Tensor, scratch: torch.Tensor) -> None:
        """Fill `message`, and leave in `values` what it does not hold. An inf or a NaN gets a scale of its kind."""
        codes, sent_scales = self._parts_of(message)
        blocks, steps = self._blocks_of(values), self._blocks_of(scratch[: len(values)])
        largest = torch.abs(blocks, out=steps).amax(-1, keepdim=True)
        sent_scales.copy_(largest.mul_(_ROUND_UP / self._largest).clamp_min_(_SMALLEST_SCALE))
        scales = sent_scales.float()
        torch.mul(blocks, scales.reciprocal(), out=steps).round_()
        blocks.addcmul_(steps, scales, value=-1)
        if self._blocks_in_unit == 2:
            steps[:, 0].add_(steps[:, 1], alpha=16)
        codes.copy_(steps[:, 0])

    def decode(self, message: torch.Tensor, target: torch.Tensor, factor: float) -> torch.Tensor:
        """Set `target` to the message's values times `factor`, and return the scales."""
        scales = self._parts_of(message)[1].float()
        self._unpack(message, target).mul_(scales * factor)
        return scales

    def add(self, message: torch.Tensor, target: torch.Tensor, scratch: torch.Tensor) -> None:
        steps = self._unpack(message, scratch[: len(target)])
        self._blocks_of(target).addcmul_(steps, self._parts_of(message)[1].float())

    def _unpack(self, message: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        steps = self._blocks_of(target)
        low = steps[:, 0].copy_(self._parts_of(message)[0])
        if self._blocks_in_unit == 2:
            high = torch.mul(low, 1 / 16, out=steps[:, 1]).round_()
            low.sub_(high, alpha=16)
        return steps

    def _blocks_of(self, values: torch.Tensor) -> torch.Tensor:
        return values.view(len(values) // self.unit_length, self._blocks_in_unit, self._block_length)

    def _parts_of(self, message: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        units = len(message) // self.unit_bytes
        codes, scales = message[: units * self._block_length], message[units * self._block_length :]
        scales = scales.view(torch.bfloat16).view(units, self._blocks_in_unit, 1)
        return codes.view(torch.int8).view(units, self._block_length), scales
