"""Join: a rank that has run out of data shadows the other ranks' collectives until all have joined."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from horovod._control import JOIN
from horovod._core.engine import Key, Operation
from horovod._core.ops.allreduce import Allreduce
from horovod._core.ops.barrier import Barrier
from horovod._core.ops.commits import CommitVote, HostUpdateCheck
from horovod._core.transport import Communicator, StreamOrder


class Join(Operation):
    """Waits until all ranks have joined. Its result is the rank that joined last.

    `shadow_others` builds the shadow of any operation that the core does not know, such as an optimizer's.
    """

    kind = "join"
    rule = JOIN

    def __init__(
        self, communicator: Communicator, gpu: int, shadow_others: Callable[[Key, Hashable], Operation] | None = None
    ) -> None:
        self._communicator, self._gpu, self._others = communicator, gpu, shadow_others
        if torch.cuda.is_initialized():
            self._gpu = gpu if gpu >= 0 else torch.cuda.current_device()
            self.order = StreamOrder.after_current([self._device_for("cuda")])

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> int:
        return next(reversed(details))

    def shadow(self, key: Key, spec: Hashable) -> Operation:
        if key[0] == Allreduce.kind:
            return Allreduce.neutral(self._communicator, spec, self._device_for)
        if key[0] == HostUpdateCheck.kind:
            return HostUpdateCheck(has_heard=False, is_ready=True)
        if key[0] == CommitVote.kind:
            return CommitVote(())
        return Barrier() if key[0] == Barrier.kind or self._others is None else self._others(key, spec)

    def _device_for(self, kind: str) -> torch.device:
        return torch.device(kind, self._gpu) if kind == "cuda" and self._gpu >= 0 else torch.device(kind)
