"""Making a group's calls on CUDA tensors, which belong to PyTorch's ProcessGroupNCCL.

Each is launched at once, on the calling thread, and the caller gets NCCL's own work object. Roundel only logs the call,
so that a hang can be named. See [Note: Watching calls].
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch

from horovod._control.health import name_group
from horovod._core import (
    ACCELERATOR,
    CallLog,
    Group,
    LaunchRecorder,
    accelerator,
    call_site,
    mixed_apis,
    timer,
    tracing,
)
from horovod._torch_private import is_stream_capturing


class NcclCalls:
    def __init__(self, group: Group, backend: Any) -> None:
        self._group, self._devices = group, group.communicator.devices
        self._gpus = self._devices.backend(ACCELERATOR)
        self._gpus.adopt(backend)
        self._is_alone = len(group.ranks) == 1
        # Only the two ends count their messages, so each peer gets a recorder. The collectives' has the key None.
        self._recorders: dict[int | None, LaunchRecorder] = {None: LaunchRecorder(self._devices.logs[""])}
        # Inside a coalescing block, the number of calls for each recorder. They are launched when the block ends.
        self._coalesced: collections.Counter[int | None] | None = None
        self.collective_gpu: int | None = None  # the GPU of the latest collective
        self.set_timeout(group.timeout)

    def set_timeout(self, seconds: float) -> None:
        for recorder in self._recorders.values():
            recorder.log.timeout = seconds

    def start_coalescing(self) -> None:
        self._coalesced = collections.Counter()

    def end_coalescing(self, device: torch.device, end: Callable[[torch.device], Any]) -> Any:
        counts, self._coalesced = self._coalesced or collections.Counter(), None
        gpu = accelerator.current_device() if device.index is None else device.index
        what = "coalesced collectives" if None in counts else "batch_isend_irecv"
        call: Callable[[], Any] = functools.partial(end, device)
        for peer, count in counts.items():  # The one launch is an entry in the log of each peer.
            call = functools.partial(self.launch, what, gpu, peer, call, (), {}, count)
        return call()

    def launch(
        self,
        what: str,
        gpu: int,
        peer: int | None,
        call: Callable[..., Any],
        args: Any,
        kwargs: Any,
        count: int = 1,
        nbytes: int = 0,
    ) -> Any:
        """Return `call(*args, **kwargs)`. `peer` is the other end of a send or a receive, by its rank in the group."""
        timer.has_gpu_work = True
        if peer is None:
            self.collective_gpu = gpu
        if self._coalesced is not None:
            self._coalesced[peer] += 1
            return call(*args, **kwargs)
        mixed_apis.launch_earlier_operations()
        if is_stream_capturing():
            self._gpus.note_capture()
            return call(*args, **kwargs)
        if self._is_alone:  # Nobody can be late, and there may be no watchdog to empty the log.
            return call(*args, **kwargs)
        recorder = self._recorders.get(peer) or self._add_recorder(peer)
        entry = recorder.begin(gpu, what, call_site(2), count)
        try:
            if tracing.recorder is None:
                work = call(*args, **kwargs)
            else:
                with tracing.recorder.launching(what):
                    work = call(*args, **kwargs)
        except BaseException:  # PyTorch has refused the arguments, so the peers will not count this call.
            recorder.log.cancel(entry, count)
            raise
        recorder.end(entry, work)
        timer.completed += 1
        timer.bytes += nbytes
        return work

    def _add_recorder(self, peer: Any) -> LaunchRecorder:
        group, log = self._group, CallLog()
        log.timeout = group.timeout
        ranks = sorted({group.own_rank, group.ranks[peer]})
        self._devices.logs[name_group(ranks, False, key=f"{group.key}#nccl")] = log
        self._recorders[peer] = LaunchRecorder(log)
        return self._recorders[peer]
