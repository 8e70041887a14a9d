"""Choosing the transports of one group of ranks."""

from __future__ import annotations

import marshal
from typing import Any

import torch

from horovod._core.transport.base import Rounds, Transport
from horovod._core.transport.fusion import Fuser
from horovod._core.transport.gloo import Gloo
from horovod._core.transport.hub import connect_rounds
from horovod._core.transport.meeting import Meeting
from horovod._core.transport.segment import share_memory
from horovod._core.transport.shared_memory import SharedMemory, segment_bytes
from horovod._core.transport.solo import Solo


class Channels:
    """Everything over which one process set talks. Building it is a collective."""

    rounds: Rounds
    _cpu: Transport

    def __init__(self, meeting: Meeting | None, use_shared_memory: bool) -> None:
        self.crosses_a_link = False
        if meeting is None or meeting.size == 1:
            self.rounds = self._cpu = Solo()
        else:
            hosts, segment = share_memory(meeting, segment_bytes) if use_shared_memory else ([], None)
            if segment and len(hosts) == 1:
                self.rounds = self._cpu = SharedMemory(segment)
            else:
                if segment:
                    segment.leave()
                self.crosses_a_link = True
                self.rounds, self._cpu = connect_rounds(meeting), Gloo(meeting)
        self.rank, self.size = self._cpu.rank, self._cpu.size
        self.fuser = Fuser()

    def transport(self, device: torch.device) -> Transport:
        return self._cpu

    def share(self, value: Any) -> list[Any]:
        """From inside an operation, collect one plain value from every rank."""
        own = marshal.dumps(value, 2)
        return [value if other == own else marshal.loads(other) for other in self.rounds.exchange(own)]

    def close(self) -> None:
        self.rounds.close()
        if not isinstance(self._cpu, Rounds):
            self._cpu.close()
