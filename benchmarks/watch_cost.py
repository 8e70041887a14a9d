"""One rank of the benchmark of watching a DDP script on Gloo: its share of a step, and its memory over many steps.

The difference between whole steps is far below a shared machine's noise. So this adds up what watching runs: the CPU
time of its hooks and of its threads. The mean covers a whole period of the checks.
"""

from __future__ import annotations

import argparse
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import nn

from figures import ROUNDEL, Table, publish
from horovod._watch import calls, steps
from models import CLASSES, MODELS

WARM_UP_STEPS = 129  # They include the samples that are taken only at the start of a job.
PERIOD_STEPS = 199
MEMORY_STEPS = 50_000

seconds_in_hooks = 0.0


def timed(hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(hook)
    def run(*arguments: Any) -> Any:
        global seconds_in_hooks
        start = time.thread_time()  # Wall time would count Gloo's threads, which often take the core just then.
        result = hook(*arguments)
        seconds_in_hooks += time.thread_time() - start
        return result

    return run


def seconds_watching() -> float:
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("roundel-")]
    if not threads:
        raise SystemExit("Nothing is watched. Start this with horovodrun, and unset ROUNDEL_WATCH.")
    return seconds_in_hooks + sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threads)


def trainer(model: nn.Module, shape: tuple[int, ...]) -> Callable[[int], None]:
    rows, labels = torch.randn(shape), torch.randint(CLASSES, shape[:1])
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9, fused=True)

    def train(count: int) -> None:
        for _ in range(count):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(rows), labels).backward()
            optimizer.step()

    return train


def measure_time(name: str) -> Table:
    train = trainer(*MODELS[name]())
    train(WARM_UP_STEPS)
    start, watching = time.perf_counter(), seconds_watching()
    train(PERIOD_STEPS)
    step, cost = (time.perf_counter() - start) / PERIOD_STEPS, (seconds_watching() - watching) / PERIOD_STEPS
    figures = {"step (ms)": step * 1e3, "watching (us)": cost * 1e6, "watching (per mille)": cost / step * 1e3}
    return {f"{name}, {figure}": {ROUNDEL: value} for figure, value in figures.items()}


def measure_memory() -> Table:
    train, process, table, done = trainer(nn.Linear(8, CLASSES), (4, 8)), psutil.Process(), {}, 0
    for total in (MEMORY_STEPS // 5, MEMORY_STEPS):
        train(total - done)
        done = total
        for name, measured in (("worker", process), ("launcher", process.parents()[1])):
            table[f"{name} at step {total:,} (MiB)"] = {ROUNDEL: measured.memory_info().rss / 2**20}
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=[*MODELS, "memory"])
    args = parser.parse_args()
    for hooks in (calls.GroupCalls, steps.StepHooks):
        hooks._before, hooks._after = timed(hooks._before), timed(hooks._after)
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    table: Table = {}
    for workload in args.workloads:
        table |= measure_memory() if workload == "memory" else measure_time(workload)
    if dist.get_rank() == 0:
        publish(table)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
