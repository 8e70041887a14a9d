"""Groups of gradients that can leave while the backward pass goes on."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import torch

from horovod._core import FUSE_BELOW, WriterStreams
from horovod.torch._gradients.slots import Slot
from horovod.torch.compression import PowerSGD

_BUCKETS = 8  # for a model between these bounds: all but the last can leave during the pass
_LEAST_BYTES = 2**20
_MOST_BYTES = {"cpu": 2**22, "cuda": 2**25}


@dataclasses.dataclass(eq=False)
class Bucket:
    number: int
    slots: list[Slot]
    missing: int = 0  # gradients that this pass has yet to produce
    device: torch.device | None = None
    streams: WriterStreams | None = None  # on a GPU


def suitable_bytes(slots: Sequence[Slot], shares_memory: bool) -> int:
    """From sizes alone, and not from times, so that every run sums in the same order."""
    parameters = [slot.parameter() for slot in slots]
    device = "cuda" if any(parameter.is_cuda for parameter in parameters) else "cpu"
    if shares_memory and device == "cpu":  # a smaller one would cost more to start than to send
        return _MOST_BYTES[device]
    return max(_LEAST_BYTES, min(_MOST_BYTES[device], sum(parameter.nbytes for parameter in parameters) // _BUCKETS))


def split(slots: Sequence[Slot], bucket_bytes: int) -> Iterator[list[Slot]]:
    """Cut slots into runs of one policy, one kind of device and about `bucket_bytes`, keeping their order."""
    kinds: dict[object, list[Slot]] = {}
    for slot in slots:
        parameter = slot.parameter()
        kinds.setdefault((slot.policy, parameter.device, slot.policy.group_of.get(id(parameter))), []).append(slot)
    for members in kinds.values():
        policy = members[0].policy
        # PowerSGD's factors are so small that a round trip for each bucket would cost more than it hides.
        if id(members[0].parameter()) in policy.group_of or isinstance(policy.compression, PowerSGD):
            yield members
        elif policy.group_count:
            length = -(-len(members) // policy.group_count)
            remaining = iter(members)
            while run := list(itertools.islice(remaining, length)):
                yield run
        else:
            yield from _by_size(members, bucket_bytes)


def _by_size(slots: list[Slot], bucket_bytes: int) -> Iterator[list[Slot]]:
    """Small tensors fill buckets of their own. Beside large ones, a few would cost each bucket another trip."""
    filling: dict[bool, tuple[list[Slot], int]] = {}
    for slot in slots:
        nbytes = slot.parameter().nbytes
        run, used = filling.pop(is_small := nbytes < FUSE_BELOW, ([], 0))
        run.append(slot)
        if used + nbytes >= bucket_bytes:
            yield run
        else:
            filling[is_small] = run, used + nbytes
    yield from (run for run, _ in filling.values())
