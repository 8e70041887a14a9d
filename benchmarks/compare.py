"""Measure Roundel and its peers in one run, taking turns, and print the ratios.

    python benchmarks/compare.py
    python benchmarks/compare.py deep wide --turns 5 --json figures.json
    python benchmarks/compare.py allreduce --link 1gbit --ranks 4 --bytes 16777216
    python benchmarks/compare.py compression --link 1gbit
    python benchmarks/compare.py horovod --horovod ENVIRONMENT

Each figure is a median. A ratio is the peer's figure over Roundel's, so above 1 Roundel is ahead. "ddp" is the
fastest of DDP's settings, and "alone" is the same step with no communication. docs/performance.md describes each
workload. With none named, it runs the main ones and redraws that page's plot.
"""

import argparse
import contextlib
import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import jobs
from extrapolation import extrapolate
from figures import ROUNDEL, Table
from link import Host, two_hosts

MODELS = ["deep", "wide", "transformer"]
MAIN = ["allreduce", *MODELS]
WORKLOADS = [
    *MAIN,
    "collectives",
    "backend",
    "backend_steps",
    "tenfold",
    "memory",
    "more_ranks",
    "sharding",
    "sharding_memory",
    "checks",
    "watching",
    "compression",
    "accuracy",
    "horovod",
    "startup",
    "control",
    "recovery",
    "checkpoint",
    "readiness",
    "useful_time",
    "useful_time_trainer",
]
SHARDING = [ROUNDEL, "sharded", "ddp with ZeRO", "alone"]
PLOT = Path(__file__).parents[1] / "docs" / "performance.svg"


def merge(tables: Iterable[Table]) -> Table:
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for table in tables:
        for figure, row in table.items():
            for name, value in row.items():
                samples[figure][name].append(value)
    return {figure: {name: statistics.median(each) for name, each in row.items()} for figure, row in samples.items()}


def with_fastest_ddp(row: dict[str, float]) -> dict[str, float]:
    settings = [value for name, value in row.items() if name.startswith("ddp, ")]
    return row | {"ddp": min(settings)} if settings else row


def _by_figure(script: str, ours: dict[str, float], theirs: dict[str, float]) -> Table:
    return {f"{script}, {figure}": {ROUNDEL: ours[figure], "torchrun": theirs[figure]} for figure in ours}


class Bench:
    def __init__(self, args: argparse.Namespace, hosts: Sequence[Host]) -> None:
        self._args, self._hosts = args, hosts

    def measure(self, workload: str) -> Table:
        once: Callable[[], Table] = (lambda: self._steps(workload)) if workload in MODELS else getattr(self, workload)
        table = merge(once() for _ in range(self._args.turns))
        return {figure: with_fastest_ddp(row) for figure, row in table.items()}

    def allreduce(self) -> Table:
        return self._collectives(["allreduce"], self._args.bytes or [4, 2**16, 2**20, 2**24, 2**27])

    def collectives(self) -> Table:
        kinds = ["broadcast", "allgather", "alltoall", "reducescatter"]
        sizes = self._args.bytes or [8, 2**20, 2**24]
        return self._collectives(kinds, sizes) | self._collectives(["burst"], [2**20])

    def backend(self) -> Table:
        return self._run("backend.py", "--bytes", *(self._args.bytes or [4, 2**20, 2**24]))

    def backend_steps(self) -> Table:
        """DDP and FSDP2, each on the roundel back end and on Gloo."""
        table = {}
        for kind in ("DDP", "FSDP2"):
            names = {ROUNDEL: f"{kind} on roundel", "gloo": f"{kind} on gloo"}
            for figure, row in self._steps("wide", "transformer", "--trainers", *names.values()).items():
                table[f"{kind}, {figure}"] = {name: row[trainer] for name, trainer in names.items()}
        return table

    def tenfold(self) -> Table:
        return self._steps("deep x10 tensors", "deep x10 bytes")

    def more_ranks(self) -> Table:
        """An Average and the training steps, in wall time and in CPU time, since the ranks may share cores."""
        sizes = self._args.bytes or [2**16, 2**20, 2**24]
        peers = ["--trainers", ROUNDEL, "ddp, static_graph", "ddp, batched copies"]
        allreduce = self._run("collectives.py", "allreduce", "--cpu-time", "--budget", 2**25, "--bytes", *sizes)
        return allreduce | self._steps(*MODELS, "--cpu-time", *peers)

    def memory(self) -> Table:
        trainers = (ROUNDEL, "ddp, default", "alone")
        return merge(self._run("train_step.py", "wide", "--steps", 1, "--memory", "--trainers", t) for t in trainers)

    def sharding(self) -> Table:
        return self._steps("wide", "transformer", "--adamw", "--trainers", *SHARDING)

    def sharding_memory(self) -> Table:
        arguments = ("wide", "--adamw", "--steps", 1, "--memory", "--trainers")
        return merge(self._run("train_step.py", *arguments, trainer) for trainer in SHARDING)

    def checks(self) -> Table:
        return self._run("check_cost.py", *MODELS)

    def watching(self) -> Table:
        return self._run("watch_cost.py", *MODELS, "memory", is_watched=True)

    def readiness(self) -> Table:
        return self._run("readiness_cost.py", "transformer", is_watched=True)

    def compression(self) -> Table:
        trainers = [
            ROUNDEL,
            "bf16",
            "int8",
            "int4",
            "PowerSGD",
            "local SGD",
            "ddp, 5 MB buckets",
            "ddp's PowerSGD",
            "alone",
        ]
        table = self._steps("transformer", "--trainers", *trainers)
        if not self._hosts:
            return table
        allreduce = self._collectives(["allreduce"], [4, 2**24])
        return table | allreduce | extrapolate(allreduce, table["transformer (ms)"])

    def accuracy(self) -> Table:
        return self._run("accuracy.py")

    def horovod(self) -> Table:
        """The two cannot share a process, so each has jobs of its own."""
        commands = [
            ("collectives.py", ["allreduce", "--without-gloo", "--bytes", *(self._args.bytes or [4, 2**20, 2**24])]),
            ("collectives.py", ["burst", "--without-gloo", "--bytes", 2**20]),
            ("train_step.py", [*MODELS, "--steps", self._args.steps, "--unfused", "--trainers", ROUNDEL]),
        ]
        tables = []
        for script, arguments in commands:
            theirs = jobs.run_in(self._args.horovod, script, arguments, self._args.ranks)
            tables += [
                self._run(script, *arguments),
                {figure: {"horovod": row[ROUNDEL]} for figure, row in theirs.items()},
            ]
        return merge(tables)

    def startup(self) -> Table:
        return jobs.start_up(self._args.ranks)

    def control(self) -> Table:
        from simulated_round import measure_rounds

        return merge([*(jobs.run("collectives.py", ["barrier"], n, self._hosts) for n in (2, 4, 8)), measure_rounds()])

    def recovery(self) -> Table:
        return jobs.recover(self._args.ranks, self._hosts)

    def checkpoint(self) -> Table:
        return jobs.run("checkpoint_pause.py", [], 1, [])

    def useful_time(self) -> Table:
        peer = self._survive("ddp", "torchrun")  # torchrun cannot run a Horovod script, so DDP stands for both.
        return _by_figure("Horovod script", self._survive("horovod"), peer) | _by_figure(
            "DDP", self._survive("ddp"), peer
        )

    def useful_time_trainer(self) -> Table:
        return _by_figure("Trainer", self._survive("trainer"), self._survive("trainer", "torchrun"))

    def _survive(self, script: str, launcher: str = ROUNDEL) -> dict[str, float]:
        return jobs.survive_kills(script, launcher, self._args.ranks, self._args.kills)

    def _collectives(self, kinds: list[str], sizes: list[int]) -> Table:
        return self._run("collectives.py", *kinds, "--bytes", *sizes, "--budget", 2**23 if self._hosts else 2**27)

    def _steps(self, *arguments: str) -> Table:
        return self._run("train_step.py", *arguments, "--steps", self._args.steps)

    def _run(self, script: str, *arguments: object, is_watched: bool = False) -> Table:
        return jobs.run(script, arguments, self._args.ranks, self._hosts, is_watched)


def print_table(table: Table) -> None:
    for figure, row in table.items():
        cells = [
            f"{name} {value:,.1f}" + f" ({value / row[ROUNDEL]:.2f}x)" * (name != ROUNDEL)
            for name, value in row.items()
        ]
        print(f"{figure:<40}{' | '.join(cells)}", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--ranks", type=int, default=2, help="processes per job")
    parser.add_argument("--turns", type=int, default=1, help="jobs per workload")
    parser.add_argument("--steps", type=int, default=20, help="timed training steps per contender and job")
    parser.add_argument("--kills", type=int, default=3, help="workers to kill in each job that measures useful time")
    parser.add_argument("--bytes", type=int, nargs="+", help="the sizes of collectives")
    parser.add_argument("--link", metavar="RATE", help="split the ranks over two hosts joined at this rate (as root)")
    parser.add_argument("--delay", type=float, default=0, metavar="MS", help="delay each direction of the link")
    parser.add_argument("--horovod", type=Path, metavar="ENVIRONMENT", help="one with the original Horovod on MPI")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the medians to this file")
    args = parser.parse_args()
    if unknown := [name for name in args.workloads if name not in WORKLOADS]:
        parser.error(f"unknown workload {unknown[0]!r}: choose from {', '.join(WORKLOADS)}")
    if min(args.ranks, args.turns, args.steps, args.kills) < 1:
        parser.error("--ranks, --turns, --steps and --kills must be at least 1")
    if any(nbytes < 4 or nbytes % 4 for nbytes in args.bytes or ()):
        parser.error("--bytes must be positive multiples of 4, the size of a float32")
    if args.delay and not args.link:
        parser.error("--delay needs a --link")
    if args.link and args.ranks % 2:
        parser.error("--link needs an even number of --ranks")
    if "horovod" in args.workloads and (args.link or not args.horovod):
        parser.error("the horovod workload needs --horovod ENVIRONMENT, and runs on one host")
    return args


def main() -> None:
    args = parse_arguments()
    tables = {}
    with two_hosts(args.link, args.delay) if args.link else contextlib.nullcontext([]) as hosts:
        for workload in args.workloads or MAIN:
            tables[workload] = Bench(args, hosts).measure(workload)
            print_table(tables[workload])
    if args.json:
        args.json.write_text(json.dumps(tables, indent=2) + "\n")
    if not args.workloads and not args.link and args.ranks == 2:
        from plot import draw

        draw(merge(tables[model] for model in MODELS), tables["allreduce"], PLOT)
        print(f"Redrew {PLOT}")


if __name__ == "__main__":
    main()
