"""Recording CUDA launches in a call log, with an event on each side. See [Note: Watching calls]."""

from __future__ import annotations

import functools
from typing import Any

from torch import cuda

from horovod._core.transport.call_log import Call, CallLog, CallSite
from horovod._core.transport.cuda import driver
from horovod._torch_private import CudaEvent, current_stream_handle


def _allow_queries(gpu: int) -> bool:
    cuda.set_device(gpu)  # A query would otherwise open a context on this thread's default, GPU 0.
    return driver.allow_queries_during_capture()  # This is false on ROCm.


class LaunchRecorder:
    """Adds the launches of one communicator to a log. It must not be used while a CUDA graph is captured."""

    def __init__(self, log: CallLog) -> None:
        self.log = log
        self._gpu = self._handle = -1  # of the latest launch's stream
        self._stream: Any = None

    def begin(self, gpu: int, what: str, site: CallSite | None = None, count: int = 1) -> Call:
        # torch.cuda.current_stream() takes half as long as a whole launch, so its result is kept.
        handle = current_stream_handle(gpu)
        if handle != self._handle or gpu != self._gpu:
            self._gpu, self._handle, self._stream = gpu, handle, cuda.current_stream(gpu)
            self.log.allow_queries = functools.partial(_allow_queries, gpu)
        before = CudaEvent()
        before.record(self._stream)
        return self.log.add(what, site, before.query, count)

    def end(self, call: Call, work: Any = None) -> None:
        """Without a work object, the launch must be ordered on the stream that was current at begin()."""
        if work is None:
            after = CudaEvent()
            after.record(self._stream)
            call.is_finished = after.query
        else:
            self.log.hold_work(call, work.is_completed)
