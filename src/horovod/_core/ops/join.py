"""Join: a rank that has run out of data shadows the other ranks' collectives until all have joined."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from horovod._control import JOIN
from horovod._core.engine import Key, Operation
from horovod._core.ops.allreduce import Allreduce
from horovod._core.ops.barrier import Barrier, ReplicaVote
from horovod._core.ops.commits import CommitVote, HostUpdateCheck
from horovod._core.transport import ACCELERATOR, Communicator, StreamOrder, accelerator


class Join(Operation):
    """Waits until all ranks have joined. Its result has each rank's `progress`, in the order in which they joined.

    `progress` holds plain values that show which steps this rank has taken. `shadow_others` builds the shadow of any
    operation that the core does not know, such as an optimizer's.
    """

    kind = "join"
    rule = JOIN

    def __init__(
        self,
        communicator: Communicator,
        gpu: int,
        progress: Any,
        shadow_others: Callable[[Key, Hashable], Operation] | None = None,
    ) -> None:
        self._communicator, self._gpu, self._others = communicator, gpu, shadow_others
        self.detail = progress
        if accelerator.is_initialized():
            self._gpu = gpu if gpu >= 0 else accelerator.current_device()
            self.order = StreamOrder.after_current([self._device_for(ACCELERATOR)])

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> dict[int, Any]:
        return details

    def shadow(self, key: Key, spec: Hashable) -> Operation:
        if key[0] == Allreduce.kind:
            return Allreduce.neutral(self._communicator, spec, self._device_for)
        if key[0] == HostUpdateCheck.kind:
            return HostUpdateCheck(has_heard=False, is_ready=True)
        if key[0] == CommitVote.kind:
            return CommitVote(())
        is_barrier = key[0] in (Barrier.kind, ReplicaVote.kind)
        return Barrier() if is_barrier or self._others is None else self._others(key, spec)

    def _device_for(self, kind: str) -> torch.device:
        return torch.device(kind, self._gpu) if kind == ACCELERATOR and self._gpu >= 0 else torch.device(kind)
