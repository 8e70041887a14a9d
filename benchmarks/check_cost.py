"""One rank of the benchmark of the checks for mistakes: the mean time of a step with them and without.

The checks work at a few steps only, so a median would hide them. This takes the mean over whole rounds of their
schedule, and also times their own code, which a noisy machine disturbs much less.
"""

from __future__ import annotations

import argparse
import statistics
import time
from unittest import mock

import horovod.torch as hvd
from figures import ROUNDEL, Table, publish
from horovod._core import session
from horovod.torch._optimizer.checks import OptimizerChecks
from models import MODELS
from train_step import Run
from turns import job

OFF = "checks off"
WARM_UP_STEPS = 50  # They include the samples that are taken only at the start of a job.
ROUND_STEPS = 94  # In this many, the checks read every weight of these models once.


def measure(model: str, rounds: int) -> Table:
    current, after_step = session.current(), OptimizerChecks.after_step
    if current.samples is None:
        raise SystemExit("The checks are off. Use two ranks or more, and unset ROUNDEL_CHECKS.")
    senders = {ROUNDEL: current.samples, OFF: None}
    runs = {name: Run(model, ROUNDEL) for name in senders}
    steps: dict[str, list[float]] = {name: [] for name in senders}
    inside: dict[str, list[float]] = {name: [] for name in senders}

    def timed_after_step(*arguments: object) -> None:
        start = time.perf_counter()
        after_step(*arguments)
        inside[OFF if current.samples is None else ROUNDEL].append((time.perf_counter() - start) * 1e6)

    with mock.patch.object(OptimizerChecks, "after_step", timed_after_step):
        for step in range(WARM_UP_STEPS + rounds * ROUND_STEPS):
            for name in sorted(senders, reverse=step % 2 == 1):
                current.samples = senders[name]  # ROUNDEL_CHECKS=0 does no more than set this to None.
                steps[name].append(runs[name].milliseconds())
    current.samples = senders[ROUNDEL]
    for run in runs.values():
        run.check()
    return {
        figure: {name: statistics.fmean(values[WARM_UP_STEPS:]) for name, values in samples.items()}
        for figure, samples in ((f"{model}, mean step (ms)", steps), (f"{model}, in the checks (us)", inside))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--rounds", type=int, default=1, help=f"of {ROUND_STEPS} timed steps for each contender")
    args = parser.parse_args()
    with job(with_gloo=False):
        table = {figure: row for model in args.models for figure, row in measure(model, args.rounds).items()}
        if hvd.rank() == 0:
            publish(table)


if __name__ == "__main__":
    main()
