"""Timing the training thread's waits for a DataLoader."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from horovod._core import Engine, timer
from horovod._patches.watching import around_loading


@functools.cache
def time_loaders() -> None:
    around_loading(_timed)


def _timed(original: Callable[[Any], Any], loader: Any) -> Any:
    if torch.compiler.is_compiling() or threading.get_ident() != Engine.training_thread:
        return original(loader)
    counted, start = timer.data + timer.transfer + timer.waiting, perf_counter()
    try:
        return original(loader)
    finally:  # A dataset may use another loader, or make a collective. Those have been counted already.
        timer.data += perf_counter() - start - (timer.data + timer.transfer + timer.waiting - counted)
