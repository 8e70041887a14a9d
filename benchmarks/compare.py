"""Measure Roundel and its peers in one run, taking turns, and print the ratios.

    python benchmarks/compare.py
    python benchmarks/compare.py allreduce --bytes 4 1048576
    python benchmarks/compare.py deep wide --turns 5 --json figures.json
    python benchmarks/compare.py allreduce --link 1gbit --ranks 4 --bytes 16777216
    python benchmarks/compare.py startup control
    python benchmarks/compare.py recovery --link 1gbit

Each figure is the median over the turns. A ratio is the peer's figure over Roundel's, so above 1
Roundel is ahead. "alone" is the same training step with no communication. "startup" times the
launchers alone. "control" times a round of simulated ranks, and a barrier in jobs of 2, 4 and 8.
"recovery" kills rank 0 of an elastic job, and times the next step of the --ranks that are left.
"""

import argparse
import contextlib
import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from contenders import ALONE, BARE_TORCHRUN, DDP, GLOO, ROUNDEL, Contender
from figures import Figures
from link import Host, two_hosts
from models import MODELS
from simulated_round import measure_rounds

WORKLOADS = ["allreduce", *MODELS, "startup", "control", "recovery"]
BARRIER_RANKS = (2, 4, 8)

# The medians by figure, then by contender.
Table = dict[str, dict[str, float]]


def take_turns(contenders: Sequence[Contender], run: Callable[[Contender], Figures], turns: int) -> Table:
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for turn in range(turns):
        # The order rotates, so that a machine whose speed drifts favours nobody.
        first = turn % len(contenders)
        for contender in [*contenders[first:], *contenders[:first]]:
            for figure, value in run(contender).items():
                samples[figure][contender.name].append(value)
    return {
        figure: {name: statistics.median(values) for name, values in row.items()} for figure, row in samples.items()
    }


def measure(workload: str, args: argparse.Namespace, hosts: Sequence[Host]) -> Table:
    if workload == "startup":
        return take_turns([ROUNDEL, BARE_TORCHRUN], lambda each: each.start_up(args.ranks), args.turns)
    if workload == "control":
        return measure_control(args.turns, hosts)
    if workload == "recovery":
        return take_turns([ROUNDEL], lambda each: each.recover(args.ranks, hosts), args.turns)
    if workload == "allreduce":
        peers, script, arguments = [GLOO], "allreduce.py", ["--bytes", *map(str, args.bytes)]
    else:
        peers, script, arguments = [DDP, ALONE], "train_step.py", [workload, "--steps", str(args.steps)]
    return take_turns([ROUNDEL, *peers], lambda each: each.run(script, arguments, args.ranks, hosts), args.turns)


def measure_control(turns: int, hosts: Sequence[Host]) -> Table:
    def barriers(contender: Contender) -> Figures:
        jobs = [contender.run("barrier.py", [], ranks, hosts) for ranks in BARRIER_RANKS]
        return {figure: value for figures in jobs for figure, value in figures.items()}

    return take_turns([ROUNDEL, GLOO], barriers, turns) | take_turns([ROUNDEL], lambda _: measure_rounds(), turns)


def print_table(workload: str, table: Table) -> None:
    names = next(iter(table.values()))
    print(f"{workload:<34}" + "".join(f"{name:>22}" for name in names))
    for figure, row in table.items():
        cells = [
            f"{value:,.1f}" if name == ROUNDEL.name else f"{value:,.1f} ({value / row[ROUNDEL.name]:.2f}x)"
            for name, value in row.items()
        ]
        print(f"  {figure:<32}" + "".join(f"{cell:>22}" for cell in cells), flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=f"any of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--ranks", type=int, default=2, help="processes per job")
    parser.add_argument("--turns", type=int, default=3, help="jobs per contender")
    parser.add_argument("--steps", type=int, default=20, help="timed training steps per job")
    parser.add_argument("--bytes", type=int, nargs="+", default=[4, 2**16, 2**20, 2**24, 2**27], help="allreduce sizes")
    parser.add_argument("--link", metavar="RATE", help="split the ranks over two hosts joined at this rate (as root)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the medians to this file")
    args = parser.parse_args()
    if unknown := [name for name in args.workloads if name not in WORKLOADS]:
        parser.error(f"unknown workload {unknown[0]!r}: choose from {', '.join(WORKLOADS)}")
    if min(args.ranks, args.turns, args.steps) < 1:
        parser.error("--ranks, --turns and --steps must be at least 1")
    if any(nbytes < 4 or nbytes % 4 for nbytes in args.bytes):
        parser.error("--bytes must be positive multiples of 4, the size of a float32")
    if args.link and args.ranks % 2:
        parser.error("--link needs an even number of --ranks")
    return args


def main() -> None:
    args = parse_arguments()
    tables = {}
    with two_hosts(args.link) if args.link else contextlib.nullcontext([]) as hosts:
        for workload in args.workloads:
            tables[workload] = measure(workload, args, hosts)
            print_table(workload, tables[workload])
    if args.json:
        args.json.write_text(json.dumps(tables, indent=2) + "\n")


if __name__ == "__main__":
    main()
