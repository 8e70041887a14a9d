"""Loss scales, and multiplying gradients by them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import torch

from horovod._torch_private import check_and_multiply, uncoalesced_values

FIRST_SCALE = 2.0**16
GROWTH_INTERVAL = 2000


@dataclasses.dataclass(eq=False)
class Scaler:
    scale: float
    is_dynamic: bool
    lowest: float
    highest: float
    unskipped: int = 0  # passes since the scale changed
    overflowed: bool = False  # since the ranks last compared scales

    @property
    def is_idle(self) -> bool:
        return not self.is_dynamic and self.scale == 1

    def back_off(self) -> None:
        self.overflowed, self.unskipped = True, 0
        if self.is_dynamic:
            self.scale = max(self.scale / 2, self.lowest)

    def grow_if_due(self) -> None:
        if self.is_dynamic and self.unskipped >= GROWTH_INTERVAL:
            self.scale, self.unskipped = min(self.scale * 2, self.highest), 0


def multiply(gradients: Iterable[torch.Tensor], factor: float) -> bool:
    """Multiply in place, and say whether all were finite. The reducer does not take this for a user's edit."""
    kinds: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for gradient in gradients:
        values = uncoalesced_values(gradient.data) if gradient.is_sparse else gradient.data
        kinds.setdefault((values.device, values.dtype), []).append(values)
    flags = []
    for (device, dtype), tensors in kinds.items():
        if dtype in (torch.float16, torch.float32):
            flags.append(torch.zeros(1, dtype=torch.float32, device=device))
            check_and_multiply(tensors, flags[-1], torch.full_like(flags[-1], factor))
        else:
            flags.append(~torch.stack([each.isfinite().all() for each in tensors]).all())
            for each in tensors:
                each.mul_(factor)
    return not any(flags)
