"""Finding out whether the ranks edited a reduced gradient in the same way, without making the host wait for a GPU.

[Note: Edited gradients]
Clipping changes a reduced gradient in the same way on every rank, and then nothing needs to be sent. Any other edit
must be averaged, or the replicas would drift apart. On the CPU the ranks compare a checksum at every step.

Reading a checksum from a GPU would stall the host, so that is done only until the edits have been alike for three
steps. After that each step starts a copy of the gradients' norms to the host, and the ranks compare those when they
have arrived, a step or two later. A difference is then too late to mend, and raises on every rank.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

import torch

from horovod._core import HostCopy, hash_tensor, is_capturing, refuse_capture
from horovod._torch_private import norms_of

DEFERRED = -1  # in place of a checksum
Norms = tuple[int, tuple[int, ...], tuple[float, ...]]  # the number of a check, its parameters, and their norms

_EXACT_STEPS = 3
_TOLERANCE = 1e-4  # different kinds of GPU may round a norm differently


def checksum(tensor: torch.Tensor) -> int:
    """Like hash_tensor(), for a sparse tensor too."""
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        return checksum(tensor.indices()) ^ checksum(tensor.values())
    return hash_tensor(tensor)


def is_slow_to_read(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu and not tensor.is_sparse


class EditChecks:
    """One process set's state for [Note: Edited gradients]. Every rank makes the same choices."""

    def __init__(self) -> None:
        self._alike_steps = 0
        self._has_differed = False
        self._started = 0
        self._on_their_way: collections.deque[tuple[int, tuple[int, ...], HostCopy]] = collections.deque()
        self._first_heard: dict[tuple[int, tuple[int, ...]], tuple[tuple[float, ...], int]] = {}
        self._awaited: dict[int, int] = {}  # how many ranks take part in each check

    def checksums(self, gradients: Sequence[torch.Tensor], is_exact: bool) -> list[int]:
        if not any(map(is_slow_to_read, gradients)):
            return list(map(checksum, gradients))
        if is_exact or self._has_differed:
            refuse_capture("A comparison of edited gradients", "Edit them alike on all ranks, after synchronize().")
        elif self._alike_steps >= _EXACT_STEPS or is_capturing():
            return [DEFERRED if is_slow_to_read(each) else checksum(each) for each in gradients]
        return list(map(checksum, gradients))

    def note_exact_result(self, were_alike: bool) -> None:
        self._alike_steps += were_alike
        self._has_differed |= not were_alike

    def start(self, gradients: dict[int, torch.Tensor], ranks: int) -> None:
        """Every rank calls this in the same step. `gradients` is empty on one that has joined, and is not counted."""
        if is_capturing():
            return
        self._started += 1
        self._awaited[self._started] = ranks
        self._awaited.pop(self._started - 1000, None)
        kinds: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for number, gradient in gradients.items():
            kinds.setdefault((gradient.device, gradient.dtype), []).append(number)
        for (_, dtype), numbers in kinds.items():
            norms = norms_of([gradients[number] for number in numbers], torch.promote_types(dtype, torch.float32))
            self._on_their_way.append((self._started, tuple(numbers), HostCopy(torch.stack(list(norms)))))

    def arrived(self) -> tuple[Norms, ...]:
        """This rank's norms that have reached the host since the last call."""
        found = []
        while self._on_their_way and not is_capturing() and (values := self._on_their_way[0][2].values()) is not None:
            check, numbers, _ = self._on_their_way.popleft()
            found.append((check, numbers, tuple(values)))
        return tuple(found)

    def first_difference(self, everyones: Sequence[Norms]) -> int | None:
        """Compare what the ranks have sent with what came before. Returns a parameter that differed, if any."""
        for check, numbers, norms in everyones:
            first, heard = self._first_heard.pop((check, numbers), (norms, 0))
            if heard + 1 < self._awaited.get(check, 0):
                self._first_heard[check, numbers] = first, heard + 1
            for number, one, other in zip(numbers, first, norms, strict=True) if first != norms else ():
                if (math.isfinite(one) or math.isfinite(other)) and not math.isclose(one, other, rel_tol=_TOLERANCE):
                    self._has_differed = True
                    return number
        return None
