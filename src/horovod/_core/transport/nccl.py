"""CUDA tensors through NCCL. A call returns once its work is ordered on the current stream."""

from __future__ import annotations

import contextlib
import datetime
import os
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from horovod._control.wire import listen
from horovod._core.transport.base import as_bytes
from horovod._core.transport.meeting import Meeting
from horovod._core.transport.torch_group import NO_TIMEOUT, TorchGroup
from horovod._errors import HorovodInternalError

_STORE_TIMEOUT = datetime.timedelta(seconds=60)


def private_store(meeting: Meeting) -> dist.Store:
    """A TCPStore on the first rank's own address. NCCL's threads poll their store, so it cannot be a Python one."""
    if meeting.index:
        host, port, prefix = meeting.read("store")
        return dist.PrefixStore(prefix, dist.TCPStore(host, port, timeout=_STORE_TIMEOUT))
    host, prefix = meeting.client.address, secrets.token_hex(16)
    listener = listen(host)
    port = listener.getsockname()[1]
    # PyTorch 2.4's libuv server cannot take a socket.
    serving: Any = {"is_master": True, "master_listen_fd": listener.detach(), "use_libuv": False}
    store = dist.TCPStore(host, port, timeout=_STORE_TIMEOUT, wait_for_workers=False, **serving)
    meeting.post("store", [host, port, prefix])
    return dist.PrefixStore(prefix, store)


@contextlib.contextmanager
def _errors_spare_the_process() -> Iterator[None]:
    """By default PyTorch answers an NCCL error by aborting the process, which an elastic job must outlive."""
    variable = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    is_chosen = variable in os.environ
    os.environ.setdefault(variable, "2")
    try:
        yield
    finally:
        if not is_chosen:
            del os.environ[variable]


class Nccl(TorchGroup):
    fuse_below = 2**22
    fuse_bytes = 2**25

    def __init__(self, meeting: Meeting) -> None:
        nccl: Any = dist.ProcessGroupNCCL
        with _errors_spare_the_process():
            super().__init__(nccl(private_store(meeting), meeting.index, meeting.size, NO_TIMEOUT))

    def _start(self, collective: Any, options: Any, *arguments: Any) -> Any:
        try:
            return collective(*arguments, options)
        except dist.DistError as error:
            raise HorovodInternalError(f"NCCL failed ({error})") from None

    def wait(self, work: Any) -> None:
        work.wait()

    def allgather(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int]) -> None:
        if len(set(counts)) > 1:
            super().allgather(source, target, counts)
        else:
            self.wait(self._group.allgather([list(as_bytes(target).chunk(self.size))], [as_bytes(source)]))

    def abort(self) -> None:
        """From any thread, end the kernels that wait for a lost peer. Before PyTorch 2.6, only close() can."""
        with contextlib.suppress(AttributeError):
            self._group.abort()

    def close(self, is_broken: bool = False) -> None:
        if is_broken:
            self.abort()
        elif hasattr(self._group, "shutdown"):
            self._group.shutdown()
        del self._group
