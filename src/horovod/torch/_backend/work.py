"""The handles that the back end's calls on CPU tensors return."""

from __future__ import annotations

import contextlib
import datetime
import threading
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from horovod import _torch_private
from horovod._control import start_thread
from horovod._core import Engine, Group, Operation, PointToPoint
from horovod.torch._backend.futures import Future, Name


class Work(_torch_private.WorkAliases, dist.Work):
    """One operation of the back end. `owner` can wait for it, and `outputs` are the caller's tensors that it fills."""

    def __init__(
        self, engine: Engine | PointToPoint, operation: Operation, outputs: list[torch.Tensor], origin: Group | Name
    ) -> None:
        """`origin` is the group of the call, or its name if a callback made it."""
        dist.Work.__init__(self)
        self._engine, self._operation, self._outputs, self._origin = engine, operation, outputs, origin
        self._futures: list[Future] = []  # those that are not complete yet

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """Wait for the result, or raise its error. After a timeout the operation goes on."""
        if timeout and not self._operation.done:
            self._wait_at_most(timeout.total_seconds())
        try:
            self._engine.wait(self._operation)
        finally:
            if self._futures and self._operation.done:
                self._complete_futures()
        return True

    def is_completed(self) -> bool:
        self.hurry()
        return self._engine.poll(self._operation)

    def is_success(self) -> bool:
        return self._operation.done and self._operation.error is None

    def exception(self) -> BaseException | None:
        return self._operation.error

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def source_rank(self) -> int:
        return int(self._operation.result)

    def synchronize(self) -> None:
        self.wait()

    def hurry(self) -> None:
        if self._operation.is_deferred and not self._operation.posted:
            self._engine.flush()

    def get_future(self) -> Future:
        origin = self._origin
        future = Future(self, origin if isinstance(origin, Name) else Name(origin, (self._operation.key,)))
        self._futures.append(future)
        self._operation.on_done = self._complete_futures_in_background
        if self._operation.done:
            self._complete_futures()
        return future

    def _collect(self) -> list[torch.Tensor]:
        self._operation.collect()
        return self._outputs

    def _complete_futures(self) -> None:
        self._operation.on_done = None
        with contextlib.suppress(IndexError):  # Several threads may get here, and each future is taken by one.
            while True:
                self._futures.pop().complete_with(self._collect)

    def _complete_futures_in_background(self) -> None:
        with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
            start_thread("roundel-future", self._complete_futures, is_daemon=False)

    def _wait_at_most(self, seconds: float) -> None:
        is_done = threading.Event()
        self.hurry()
        # The base class's method leaves the numbering of the script's callbacks alone.
        torch.futures.Future.add_done_callback(self.get_future(), lambda _: is_done.set())
        if not is_done.wait(seconds):
            raise RuntimeError(f"Timed out after {seconds:g} s in {self._operation.describe()}.")


class FinishedWork(Work):
    """The handle of a blocking call. PyTorch waits for it at once, which should cost nothing."""

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        return True


class CombinedWork(dist.Work):
    """The operations of one coalescing block."""

    def __init__(self, works: Sequence[Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def get_future(self) -> Any:
        everything = torch.futures.collect_all([work.get_future() for work in self._works])
        return everything.then(lambda done: [tensor for future in done.value() for tensor in future.value()])
