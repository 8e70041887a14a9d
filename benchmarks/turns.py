"""Contenders that share one job and take turns, so that a machine whose speed drifts favours nobody."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

import horovod.torch as hvd


@contextlib.contextmanager
def job(with_gloo: bool = True) -> Iterator[None]:
    torch.set_num_threads(1)
    if with_gloo:
        dist.init_process_group("gloo")
    hvd.init()
    yield
    hvd.shutdown()
    if with_gloo:
        dist.destroy_process_group()


def timed(action: Callable[[], object]) -> float:
    hvd.barrier()  # so that the ranks' skew is not timed
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def take_turns(contenders: dict[str, Callable[[], float]], turns: int, streak: int, warm_up: int) -> dict[str, float]:
    """The median of each contender's results. It runs `streak` times in a turn, to keep the caches its own."""
    names, samples = list(contenders), {name: [] for name in contenders}
    for contender in contenders.values():
        for _ in range(warm_up):
            contender()
    for turn in range(turns):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name] += [contenders[name]() for _ in range(streak)]
    return {name: statistics.median(values) for name, values in samples.items()}
