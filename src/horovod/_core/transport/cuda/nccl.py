"""CUDA tensors through NCCL. A call returns once its work is ordered on the current stream."""

from __future__ import annotations

import datetime
import threading
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from horovod import _torch_private
from horovod._core.transport.arithmetic import ReduceOp, divide
from horovod._core.transport.base import Work, as_bytes
from horovod._core.transport.cuda import nccl_settings
from horovod._core.transport.private_store import is_private, private_store
from horovod._core.transport.rendezvous import Rendezvous
from horovod._core.transport.torch_group import (
    NO_ARITHMETIC,
    NO_TIMEOUT,
    TORCH_OPS,
    GroupWork,
    TorchGroup,
    connect_interruptibly,
    leak,
    split_divisor,
)
from horovod._errors import HorovodInternalError
from horovod._settings import variables_set

_ABORT_SECONDS = 10
# PyTorch puts NCCL's name for an error into its message. No reset can cure these.
_PERMANENT_ERRORS = ("ncclInvalidUsage", "ncclInvalidArgument", "ncclUnhandledCudaError")
# With either of these on, a thread of PyTorch's polls the group's store. See [Note: Private store].
_NO_POLLING = {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0", "TORCH_NCCL_PROPAGATE_ERROR": "0"}


def translate(error: dist.DistError) -> RuntimeError:
    """Only a fault of a peer or of the network becomes a HorovodInternalError, which an elastic job retries."""
    if any(name in str(error) for name in _PERMANENT_ERRORS):
        return RuntimeError(f"NCCL failed, and a retry would fail too. Set NCCL_DEBUG=WARN to see why.\n{error}")
    return HorovodInternalError(f"NCCL failed ({error})")


def create_process_group(
    store: dist.Store, rank: int, size: int, options: Any, timeout: datetime.timedelta, is_elastic: bool
) -> Any:
    """Return a ProcessGroupNCCL. It makes its communicator in its first collective."""
    _torch_private.set_timeout_in(options, timeout)
    with nccl_settings.error_handling(is_elastic), variables_set(_NO_POLLING if is_private(store) else {}):
        return getattr(dist, "ProcessGroupNCCL")(store, rank, size, options)  # noqa: B009


def connect(rendezvous: Rendezvous | None, device: torch.device, is_elastic: bool) -> Nccl:
    """Create the NCCL communicator. All ranks must call this together.

    A communicator cannot be aborted while it starts, so it starts on a thread that the caller can abandon.
    """
    rank, size = (rendezvous.index, rendezvous.size) if rendezvous else (0, 1)
    store = private_store(rendezvous)
    store.set_timeout(NO_TIMEOUT)  # The watchdog names a rank that is late.

    def start() -> Nccl:
        try:
            process_group = getattr(dist, "ProcessGroupNCCL")  # noqa: B009
            options = process_group.Options(is_high_priority_stream=True)  # The kernels run on a stream of the group's.
            transport = Nccl(create_process_group(store, rank, size, options, NO_TIMEOUT, is_elastic), store)
        except dist.DistError as error:
            raise translate(error) from None
        try:
            with torch.cuda.device(device):
                probe = torch.zeros(1, device=device)
                transport.allreduce(probe, probe, ReduceOp.Sum)
        except BaseException:
            transport.close(is_broken=True)
            raise
        return transport

    return connect_interruptibly(start, rendezvous.keep_waiting if rendezvous else lambda: None, is_daemon=True)


class Nccl(TorchGroup):
    """`group` is a ProcessGroupNCCL. Its `store` is kept alive here."""

    fuse_below = 2**20
    fuse_bytes = 2**25

    def __init__(self, group: Any, store: dist.Store | None = None) -> None:
        super().__init__(group)
        self._store = store
        self.is_in_graph = False  # a CUDA graph holds one of its kernels
        self._aborter: threading.Thread | None = None

    def _start(self, collective: Any, options: Any, *arguments: Any) -> Any:
        try:
            return collective(*arguments, options)
        except dist.DistError as error:
            raise translate(error) from None

    def wait(self, work: Any) -> None:
        try:
            work.wait()
        except dist.DistError as error:
            raise translate(error) from None

    def _reduce_options(self, options: Any, op: ReduceOp, divisor: float) -> float:
        """Have NCCL average, if that is what is asked for. Returns the divisor that is left to apply."""
        is_average = op == ReduceOp.Sum and divisor == self.size > 1
        options.reduceOp = dist.ReduceOp.AVG if is_average else TORCH_OPS[op]
        return 1 if is_average else divisor

    def start_allreduce(self, source: torch.Tensor, target: torch.Tensor, op: ReduceOp, divisor: float = 1) -> Work:
        options = dist.AllreduceOptions()
        if source.dtype in NO_ARITHMETIC or self._reduce_options(options, op, divisor) != 1:
            return super().start_allreduce(source, target, op, divisor)
        if target.data_ptr() != source.data_ptr():
            target.copy_(source)
        return GroupWork(self, [self._start(self._group.allreduce, options, [target])])

    def allreduce_each(self, tensors: Sequence[torch.Tensor], op: ReduceOp, divisor: float = 1) -> None:
        options = dist.AllreduceCoalescedOptions()
        if tensors[0].dtype in NO_ARITHMETIC or self._reduce_options(options, op, divisor) != 1:
            super().allreduce_each(tensors, op, divisor)
        else:
            self.wait(self._start(self._group.allreduce_coalesced, options, list(tensors)))

    def start_allgather(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int]) -> Work:
        if len(set(counts)) > 1:  # NCCL's allgather takes equal parts only
            return super().start_allgather(source, target, counts)
        collective, options = _torch_private.flat_allgather(self._group)
        return GroupWork(self, [self._start(collective, options, as_bytes(target), as_bytes(source))])

    def reducescatter(
        self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int], op: ReduceOp, divisor: float = 1
    ) -> None:
        if source.dtype in NO_ARITHMETIC or not all(counts):
            super().reducescatter(source, target, counts, op, divisor)
            return
        options = dist.ReduceScatterOptions()
        early, late = split_divisor(source.dtype, self._reduce_options(options, op, divisor))
        source = source if early == 1 else source / early
        if len(set(counts)) == 1:
            self.wait(self._start(_torch_private.flat_reducescatter(self._group), options, target, source))
        else:  # PyTorch turns uneven parts into one group of NCCL's reduce
            self.wait(self._start(self._group.reduce_scatter, options, [target], [list(source.split(list(counts)))]))
        divide(target, late)

    def has_failed(self) -> bool:
        """Whether PyTorch's watchdog has seen an error in a queued kernel. PyTorch reports that only since 2.7."""
        return hasattr(self._group, "get_error") and self._group.get_error().name != "SUCCESS"

    def abort(self) -> None:
        """From any thread, start to end the kernels that wait for a lost peer. Their results are then wrong.

        Each abort gets a thread, since it can wait for the kernels of another communicator until those end too.
        """
        if self._aborter is None:
            abort = _torch_private.abort_of(self._group)
            aborter = threading.Thread(target=abort, name="roundel-abort", daemon=True)
            aborter.start()
            self._aborter = aborter

    def close(self, is_broken: bool = False) -> None:
        if is_broken:
            self.abort()
        if self._aborter is not None:
            self._aborter.join(_ABORT_SECONDS)
        if self._aborter is not None or self.is_in_graph:
            # The destructor would join PyTorch's watchdog, which may be asleep, and would wait for every CUDA graph
            # that holds the communicator to be freed.
            leak(self._group)
        elif hasattr(self._group, "shutdown"):  # before PyTorch 2.6, the destructor does this
            self._group.shutdown()
