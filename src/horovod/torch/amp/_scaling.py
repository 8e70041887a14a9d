"""Loss scales, and the overflow checks that adjust them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import torch

from horovod._torch_private import (
    check_and_multiply,
    foreach_multiply,
    foreach_non_finite,
    grouped_for_foreach,
    uncoalesced_values,
)

FIRST_SCALE = 2.0**16
GROWTH_INTERVAL = 2000
_MAX_PENDING_CHECKS = 1024  # This bounds the memory of a loop that never calls step().

# A condition that the host has not read yet. It holds if any of these float32 tensors of shape (1,) is not zero.
Flags = list[torch.Tensor]


@dataclasses.dataclass(eq=False)
class Scaler:
    scale: float
    is_dynamic: bool
    lowest: float
    highest: float
    unskipped: int = 0  # The number of backward passes since the scale changed.
    overflowed: bool = False  # Whether it has overflowed since the ranks last compared their scales.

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


@dataclasses.dataclass
class OverflowCheck:
    """Whether one optimizer's gradients had an inf or a NaN, before and after they were reduced or added to."""

    scaler: Scaler
    scale: float
    before: Flags
    after: Flags
    skip_step: Callable[[], None]


class PendingChecks:
    """The overflow checks of one amp.initialize(), kept on the device so that a step reads them all at once."""

    def __init__(self) -> None:
        self._checks: list[OverflowCheck] = []

    def add(self, check: OverflowCheck) -> None:
        self._checks.append(check)
        if len(self._checks) >= _MAX_PENDING_CHECKS:
            self.resolve()

    def discard(self) -> None:
        self._checks = []

    def resolve(self, *others: Flags) -> list[bool]:
        """Read the checks and act on each overflow. Return the values of `others`, which share that read."""
        checks, self._checks = self._checks, []
        values = iter(_read([*(flags for check in checks for flags in (check.before, check.after)), *others]))
        for check in checks:
            before, after = next(values), next(values)
            if after:
                check.skip_step()
                # The scale stays if the gradients had overflowed earlier, or if it has been lowered since this pass.
                if not before and check.scaler.scale >= check.scale:
                    check.scaler.back_off()
        return list(values)


def _read(conditions: Sequence[Flags]) -> list[bool]:
    """Evaluate the conditions with one read of each device."""
    values: dict[int, float] = {}
    for (flags,) in grouped_for_foreach([flag for condition in conditions for flag in condition]):
        values.update(zip(map(id, flags), torch.cat(flags).tolist(), strict=True))
    return [any(values[id(flag)] for flag in condition) for condition in conditions]


def multiply(gradients: Iterable[torch.Tensor], factor: float) -> Flags:
    """Multiply in place, and return whether there was an inf or a NaN.

    Version counters do not change, so the gradient tracker does not mistake this for an edit by the script.
    """
    values = [uncoalesced_values(gradient.data) if gradient.is_sparse else gradient.data for gradient in gradients]
    flags = []
    for (tensors,) in grouped_for_foreach(values):
        if tensors[0].dtype in (torch.float16, torch.float32):
            flags.append(torch.zeros(1, dtype=torch.float32, device=tensors[0].device))
            check_and_multiply(tensors, flags[-1], torch.full_like(flags[-1], factor))
        else:
            flags += [flag.float().view(1) for flag in foreach_non_finite(tensors)]
            foreach_multiply(tensors, factor)
    return flags
