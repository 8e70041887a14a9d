"""The data loaders, at Horovod's path for them."""

from __future__ import annotations

import atexit
import contextlib
import queue
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from horovod._counts import whole_count

__all__ = ["AsyncDataLoaderMixin", "BaseDataLoader"]

_POLL_SECONDS = 0.05
_EXIT_SECONDS = 5.0  # for a batch that is being read when Python exits


class BaseDataLoader:
    """A subclass defines __len__() and _iterate(), which gives one epoch's batches."""

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__().")

    def __iter__(self) -> Iterator[Any]:
        return map(self._process_batch, self._iterate())

    def _iterate(self) -> Iterable[Any]:
        raise NotImplementedError(f"{type(self).__name__} must define _iterate().")

    def _process_batch(self, batch: Any) -> Any:
        """Change a batch before it is given out. It runs on the thread that trains."""
        return batch


class _EndOfEpoch(NamedTuple):
    error: BaseException | None = None


class AsyncDataLoaderMixin:
    """Runs a loader's _iterate() on a thread, epoch after epoch. List it before the loader among the base classes.

    The thread keeps up to `async_loader_queue_size` batches ready. With 0 there is no thread. A loop that stops early
    leaves the rest of its epoch to the next loop, as in Horovod.
    """

    _iterate: Any
    _process_batch: Any

    def __init__(
        self, async_loader_queue_size: int = 64, debug_data_loader: bool = False, *args: Any, **kwargs: Any
    ) -> None:
        self.async_loader_queue_size = whole_count(async_loader_queue_size, "async_loader_queue_size", least=0)
        self.debug_data_loader = debug_data_loader
        self._reader: _Reader | None = None
        super().__init__(*args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        yield from map(self._process_batch, self._read_ahead() if self.async_loader_queue_size else self._iterate())

    def close_async_loader(self) -> None:
        """End the thread, and drop the batches that it has read. The next loop starts a new epoch."""
        if (reader := self._reader) is not None:
            self._reader = None
            atexit.unregister(reader.close)
            reader.close()

    def _read_ahead(self) -> Iterator[Any]:
        reader = self._reader = self._reader or _Reader(self._iterate, self.async_loader_queue_size)
        while not isinstance(item := reader.take(), _EndOfEpoch):
            yield item
        if item.error is not None:
            self.close_async_loader()
            raise item.error


class _Reader(threading.Thread):
    def __init__(self, iterate: Any, room: int) -> None:
        super().__init__(name="roundel-data-loader", daemon=True)
        self._iterate, self._items, self.is_closed = iterate, queue.Queue[Any](room), threading.Event()
        self.start()
        atexit.register(self.close, _EXIT_SECONDS)  # A daemon thread that is inside PyTorch would abort the exit.

    def close(self, seconds: float | None = None) -> None:
        self.is_closed.set()
        self.join(seconds)

    def run(self) -> None:
        try:
            while all(map(self._offer, self._iterate())) and self._offer(_EndOfEpoch()):
                pass
        except BaseException as error:
            self._offer(_EndOfEpoch(error))

    def take(self) -> Any:
        while not self.is_closed.is_set():
            with contextlib.suppress(queue.Empty):
                return self._items.get(timeout=_POLL_SECONDS)
        return _EndOfEpoch()

    def _offer(self, item: Any) -> bool:
        """Queue an item, and return whether the loader is still open."""
        while not self.is_closed.is_set():
            with contextlib.suppress(queue.Full):
                self._items.put(item, timeout=_POLL_SECONDS)
                return True
        return False
