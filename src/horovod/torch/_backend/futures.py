"""The futures of the back end's calls.

[Note: Callbacks of futures]
A callback, such as a DDP communication hook's, may start collectives and wait for them. So it cannot run on the thread
that drives the engine, and each future is completed by a thread that waits for it, or else by a new one. Callbacks
therefore run in a different order on each rank. Their collectives are named after the callback, and not numbered with
all others, so that the right ones are still matched. The name leaves out the future's group, because a callback may
reduce across groups, as from each host's own to that of all hosts.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from horovod import _torch_private

if TYPE_CHECKING:
    from horovod.torch._backend.work import Work


class _Callback(threading.local):
    names: Iterator[Hashable] | None = None  # for the collectives of the callback that this thread is running


running_callback = _Callback()


class FutureError(RuntimeError):
    """The error of a failed future.

    To C++ code such as DDP's, a future that Python has failed has succeeded, with the error as its value. That code
    looks for tensors in the value by pickling it, so refusing to be pickled makes it fail with the right message.
    """

    def __reduce__(self) -> NoReturn:
        raise RuntimeError(str(self))


class Future(torch.futures.Future[Any]):
    """A future whose wait() drives the engine, and whose callbacks follow [Note: Callbacks of futures]."""

    def __init__(self, work: Work, name: Hashable, devices: list[Any]) -> None:
        """`name` is the same on every rank."""
        super().__init__(devices=devices)
        self._work, self._name, self._devices = work, name, devices
        self._callbacks = itertools.count()
        self._error: Exception | None = None
        if _torch_private.current_graph_task() >= 0:
            # DDP waits for its futures in C++ when the pass ends. Waiting here first lets this thread do the transfer,
            # shows the watchdog where it is, and raises an error with its own type.
            _torch_private.after_backward(self._finish)

    def complete_with(self, compute: Callable[[], Any]) -> None:
        try:
            value = compute()
        except Exception as error:
            self._error = error
            self.set_exception(FutureError(f"{type(error).__name__}: {error}"))
        else:
            self.set_result(value)

    def wait(self) -> Any:
        self._work.wait()
        return self._with_own_error(super().wait)

    def value(self) -> Any:
        return self._with_own_error(super().value)

    def done(self) -> bool:
        self._work.hurry()
        return super().done()

    def then(self, callback: Callable[[Any], Any]) -> Future:
        name = self._name, next(self._callbacks)
        following = Future(self._work, name, self._devices)
        self._add_callback(name, lambda: following.complete_with(lambda: callback(self)))
        return following

    def add_done_callback(self, callback: Callable[[Any], Any]) -> None:
        self._add_callback((self._name, next(self._callbacks)), lambda: callback(self))

    def _add_callback(self, name: Hashable, callback: Callable[[], object]) -> None:
        def run(_: object) -> None:
            outer, running_callback.names = running_callback.names, ((name, number) for number in itertools.count())
            try:
                callback()
            finally:
                running_callback.names = outer

        self._work.hurry()
        super().add_done_callback(run)

    def _finish(self) -> None:
        self.wait()

    def _with_own_error(self, read: Callable[[], Any]) -> Any:
        try:
            return read()
        except FutureError as error:
            raise self._error or error from None
