"""Timing the training thread's waits for a DataLoader."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader

from horovod._core import Engine, timer
from horovod._torch_private import LoaderIterator


@functools.cache
def time_loaders() -> None:
    DataLoader.__iter__ = _timed(DataLoader.__iter__)  # type: ignore[method-assign]
    LoaderIterator.__next__ = _timed(LoaderIterator.__next__)


def _timed(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(original)
    def timed(self: Any) -> Any:
        if threading.get_ident() != Engine.training_thread:
            return original(self)
        counted, start = timer.data + timer.transfer + timer.waiting, perf_counter()
        try:
            return original(self)
        finally:  # A dataset may use another loader, or make a collective. Those have been counted already.
            timer.data += perf_counter() - start - (timer.data + timer.transfer + timer.waiting - counted)

    return timed
