"""The futures of the back end's calls.

[Note: Callbacks of futures]
A callback, such as a DDP communication hook's, may start collectives and wait for them. So it cannot run on the thread
that drives the engine, and each future is completed by a thread that waits for it, or else by a new one. Callbacks
therefore run in a different order on each rank. Their collectives are named after the callback, and not numbered with
all others, so that the right ones are still matched.

A name starts with the group of the call that the chain of callbacks began with. A callback may also reduce across
groups, as from each host's own to that of all hosts, and then the ranks have begun in different groups. Those count as
the same if each rank gave its group a callback at the same point in its order of groups.
"""

from __future__ import annotations

import collections
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch

from horovod import _torch_private
from horovod._core import Group

if TYPE_CHECKING:
    from horovod.torch._backend.work import Work


# For each generation of the job, the keys of this rank's groups, numbered in the order of their first callbacks.
_group_numbers: dict[str, dict[str, int]] = collections.defaultdict(dict)


class Name(NamedTuple):
    """The place of a future, a callback or a call in a chain of callbacks. See [Note: Callbacks of futures]."""

    origin: Group  # the group of the chain's first call
    path: tuple[Hashable, ...]  # that call's key, and then a number for each link of the chain

    def children(self) -> Iterator[Name]:
        return (Name(self.origin, (*self.path, number)) for number in itertools.count())

    def number_origin(self) -> int:
        numbers = _group_numbers[self.origin.context.membership.key]
        return numbers.setdefault(self.origin.key, len(numbers))

    def for_call_in(self, group: Group) -> Hashable:
        """Return the name under which the ranks of `group` match this call."""
        is_known_to_all = group is self.origin or set(group.ranks).issubset(self.origin.ranks)
        return self.origin.key if is_known_to_all else self.number_origin(), self.path


class _Callback(threading.local):
    names: Iterator[Name] | None = None  # for the collectives of the callback that this thread is running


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

    def __init__(self, work: Work, name: Name) -> None:
        super().__init__()
        self._work, self._callback_names = work, name.children()
        self._error: Exception | None = None
        if _torch_private.current_graph_task() >= 0:
            # DDP waits for its futures in C++ when the pass ends. Waiting here first lets this thread do the transfer,
            # shows the watchdog where it is, and raises an error with its own type.
            _torch_private.after_backward(self.wait)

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
        name = next(self._callback_names)
        following = Future(self._work, name)
        self._add_callback(name, lambda: following.complete_with(lambda: callback(self)))
        return following

    def add_done_callback(self, callback: Callable[[Any], Any]) -> None:
        self._add_callback(next(self._callback_names), lambda: callback(self))

    def _add_callback(self, name: Name, callback: Callable[[], object]) -> None:
        def run(_: object) -> None:
            outer, running_callback.names = running_callback.names, name.children()
            try:
                callback()
            finally:
                running_callback.names = outer

        name.number_origin()  # Here the order is the script's own, and in the callback it would not be.
        self._work.hurry()
        super().add_done_callback(run)

    def _with_own_error(self, read: Callable[[], Any]) -> Any:
        try:
            return read()
        except FutureError as error:
            raise self._error or error from None
