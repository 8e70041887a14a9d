"""One rank of the training benchmark: the median time of a step, or the peak memory."""

from __future__ import annotations

import argparse
import resource

import torch
from torch import nn

import horovod.torch as hvd
from figures import ROUNDEL, publish
from models import CLASSES, MODELS
from trainers import ALONE, BACKENDS, DDP_SETTINGS, LOCAL_SGD, LOCAL_STEPS, TRAINERS
from turns import cpu_times, job, take_turns, timed

STREAK = 2


class Run:
    def __init__(self, model_name: str, trainer: str, is_adamw: bool = False, is_fused: bool = True) -> None:
        # Each rank has its own weights and rows, so only communication can make the replicas agree.
        torch.manual_seed(hvd.rank())
        model, shape = MODELS[model_name]()
        self._batch, self._labels = torch.randn(shape), torch.randint(CLASSES, shape[:1])
        parameters, options = model.parameters(), {"fused": True} if is_fused else {}
        if is_adamw:
            optimizer = torch.optim.AdamW(parameters, 1e-4, **options)
        else:
            optimizer = torch.optim.SGD(parameters, 1e-3, 0.9, **options)
        self._model, self._optimizer = TRAINERS[trainer](model, optimizer)
        self._trainer, self._start = trainer, self._checksum()

    def milliseconds(self) -> float:
        steps = LOCAL_STEPS if self._trainer == LOCAL_SGD else 1
        return timed(lambda: [self._step() for _ in range(steps)]) * 1e3 / steps

    def check(self) -> None:
        ends = hvd.allgather_object(self._checksum())
        if not abs(ends[hvd.rank()] - self._start) > 0:
            raise SystemExit(f"{self._trainer}: the weights stood still or became NaN")
        if self._trainer != ALONE and len(set(ends)) != 1:
            raise SystemExit(f"{self._trainer}: the replicas differ, with checksums {ends}")

    def _step(self) -> None:
        self._optimizer.zero_grad()
        nn.functional.cross_entropy(self._model(self._batch), self._labels).backward()
        self._optimizer.step()

    def _checksum(self) -> float:
        whole = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in self._model.parameters())
        return sum(each.detach().double().sum().item() for each in whole)


def measure(model_name: str, args: argparse.Namespace) -> dict[str, float]:
    runs = {trainer: Run(model_name, trainer, args.adamw, not args.unfused) for trainer in args.trainers}
    steps = args.steps
    row = take_turns({name: run.milliseconds for name, run in runs.items()}, -(-steps // STREAK), STREAK, warm_up=3)
    for run in runs.values():
        run.check()
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=[ROUNDEL, *DDP_SETTINGS, ALONE])
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--memory", action="store_true", help="of one model and one trainer")
    parser.add_argument("--adamw", action="store_true", help="in place of SGD with momentum")
    parser.add_argument("--unfused", action="store_true", help="for a PyTorch without fused optimizers on the CPU")
    parser.add_argument("--cpu-time", action="store_true", help="also give the CPU time of all ranks together")
    args = parser.parse_args()

    with job(with_gloo=any(name.startswith("ddp") or name in BACKENDS for name in args.trainers)):
        table = {}
        for model in args.models:
            table[f"{model} (ms)"] = measure(model, args)
            if args.cpu_time:
                table[f"{model}, CPU time (ms)"] = cpu_times()
        if args.memory:
            peak = max(hvd.allgather_object(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)) / 1024
            table = {f"{args.models[0]}, peak memory (MiB)": {args.trainers[0]: peak}}
        if hvd.rank() == 0:
            publish(table)


if __name__ == "__main__":
    main()
