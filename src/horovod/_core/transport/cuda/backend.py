"""The device backend for CUDA tensors. It picks their transport, and logs each operation's launch."""

from __future__ import annotations

import collections
import logging
from typing import Any

import torch
import torch.distributed as dist
from torch import cuda

from horovod._control import name_ranks
from horovod._core.transport.base import CPU, Transport
from horovod._core.transport.call_log import Call, CallLog
from horovod._core.transport.cuda import driver, nccl, nccl_settings
from horovod._core.transport.cuda.launch_order import LaunchTurn
from horovod._core.transport.cuda.launches import LaunchRecorder
from horovod._core.transport.cuda.staged import Staged
from horovod._core.transport.devices import DeviceBackend, DeviceContext
from horovod._errors import ArgumentError

_log = logging.getLogger(__name__)
_has_announced_staging = False


def reason_to_stage(gpus: list[str | None], ranks: list[int], choice: str) -> str | None:
    """Return why NCCL cannot be used, or None if it can.

    `gpus` identifies each rank's GPU, and has None for a rank whose PyTorch has no NCCL.
    """
    if choice == "gloo":
        return "ROUNDEL_TRANSPORT is gloo"
    if lacking := [rank for rank, gpu in zip(ranks, gpus, strict=True) if gpu is None]:
        return f"PyTorch has no NCCL on {name_ranks(lacking)}"
    most_used, users = collections.Counter(gpus).most_common(1)[0]
    if users > 1 and choice != "nccl":
        sharers = name_ranks(rank for rank, gpu in zip(ranks, gpus, strict=True) if gpu == most_used)
        return (
            f"{sharers} share a GPU. Give each rank its own with torch.cuda.set_device(hvd.local_rank()), "
            "or set ROUNDEL_TRANSPORT=nccl to use NCCL all the same"
        )
    return None


class CudaBackend(DeviceBackend):
    """Connects at the first operation on CUDA tensors. Without NCCL, it copies tensors to the CPU's transport."""

    def __init__(self, context: DeviceContext, log: CallLog) -> None:
        super().__init__(context, log)
        keep_waiting = context.rendezvous.keep_waiting if context.rendezvous else lambda: None
        self._turn = LaunchTurn(context.cpu.rank, context.allgather_object, keep_waiting)
        self._transport_device: torch.device | None = None  # NCCL's device, or the CPU
        self._nccl: nccl.Nccl | None = None
        self._recorder = LaunchRecorder(log)
        self._is_in_operation = False
        self._open: Call | None = None  # the running operation's call, if it is logged

    @classmethod
    def prepare(cls, address: str | None, rank: int, local_size: int, choice: str) -> None:
        nccl_settings.prepare(address, rank, local_size, is_forced=choice == "nccl")

    @property
    def is_asynchronous(self) -> bool:
        return self._nccl is not None

    @property
    def is_used(self) -> bool:
        return self._transport_device is not None

    def transport(self, device: torch.device, what: str, orders_launches: bool) -> Transport:
        if self._cpu.size == 1 and self._choice != "nccl":
            return self._cpu
        if not self._is_in_operation:
            self._begin_operation(device, what, orders_launches)
        assert self._transport_device is not None
        inner = self._nccl or self._cpu
        return inner if device == self._transport_device else Staged(inner, self._transport_device)

    def _begin_operation(self, device: torch.device, what: str, orders_launches: bool) -> None:
        if orders_launches and self._transport_device != CPU:
            self._turn.acquire()
        if self._transport_device is None:
            self._connect(device)
        self._is_in_operation = True
        if cuda.is_current_stream_capturing():
            self.note_capture()
        elif self._cpu.size > 1:  # A job of one rank may have no watchdog to remove finished calls.
            self._open = self._recorder.begin(device.index, what)

    def note_capture(self) -> None:
        if self._nccl is not None:
            self._nccl.is_in_graph = True

    def end_operation(self) -> None:
        self._turn.release()
        launch, self._open, self._is_in_operation = self._open, None, False
        if launch is not None:
            self._recorder.end(launch)

    def adopt(self, backend: Any) -> None:
        self._nccl = nccl.Nccl(backend)

    def _connect(self, device: torch.device) -> None:
        global _has_announced_staging
        own = driver.gpu_identity(device.index) if dist.is_nccl_available() else None
        gpus, choices = zip(*self._share((own, self._choice)), strict=True)
        choice = "gloo" if "gloo" in choices else choices[0]
        ranks = list(self._rendezvous.ranks) if self._rendezvous else [0]
        if reason := reason_to_stage(list(gpus), ranks, choice):
            if self._cpu.rank == 0 and not _has_announced_staging:
                _log.warning("CUDA tensors go through the CPU, which is slower than NCCL, because %s.", reason)
            _has_announced_staging, self._transport_device = True, CPU
            return
        if self._rendezvous and len(set(gpus)) < len(gpus):
            nccl_settings.allow_shared_gpus(self._rendezvous.store.address, ranks[self._cpu.rank])
        self._nccl, self._transport_device = nccl.connect(self._rendezvous, device, self._is_elastic), device
        _log.info("rank %d sends CUDA tensors through NCCL on %s", ranks[self._cpu.rank], device)

    def check_capture(self) -> None:
        if self._nccl is not None or (self._cpu.size == 1 and self._choice != "nccl"):
            return
        raise ArgumentError(
            "A collective cannot be captured in a CUDA graph while tensors go through the CPU. Give each rank its own "
            "GPU, or set ROUNDEL_TRANSPORT=nccl."
            if self.is_used
            else "The first collective on CUDA tensors cannot be captured in a CUDA graph. Run a warm-up step first."
        )

    def failure(self) -> str | None:
        has_failed = self._nccl is not None and self._nccl.has_failed()
        return "NCCL lost a peer or a link while its kernels ran" if has_failed else None

    def abort(self) -> None:
        if self._nccl is not None:
            self._nccl.abort()

    def close(self, is_broken: bool) -> None:
        transport, self._nccl = self._nccl, None
        if transport is not None:
            transport.close(is_broken)
