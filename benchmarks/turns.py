"""Contenders that share one job and take turns, so that a machine whose speed drifts favours nobody."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

import horovod.torch as hvd

_cpu_shares: list[float] = []  # for each timed action, this rank's CPU time over its wall time
_cpu_samples: dict[str, list[float]] = {}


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
    cpu_start, start = time.process_time(), time.perf_counter()
    action()
    seconds = time.perf_counter() - start
    _cpu_shares.append((time.process_time() - cpu_start) / seconds)
    return seconds


def take_turns(contenders: dict[str, Callable[[], float]], turns: int, streak: int, warm_up: int) -> dict[str, float]:
    """The median of each contender's results. It runs `streak` times in a turn, to keep the caches its own."""
    names, samples = list(contenders), {name: [] for name in contenders}
    _cpu_samples.clear()
    for contender in contenders.values():
        for _ in range(warm_up):
            contender()
    for turn in range(turns):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            for _ in range(streak):
                samples[name].append(contenders[name]())
                _cpu_samples.setdefault(name, []).extend(samples[name][-1] * share for share in _cpu_shares[-1:])
    return {name: statistics.median(values) for name, values in samples.items()}


def cpu_times() -> dict[str, float]:
    """For each contender of the last take_turns(), the CPU time of all ranks together, in the unit of its results."""
    everyone = hvd.allgather_object({name: statistics.median(values) for name, values in _cpu_samples.items()})
    return {name: sum(own[name] for own in everyone) for name in _cpu_samples}
