"""Measure Roundel and its peers in one run, taking turns, and print the ratios.

    python benchmarks/compare.py
    python benchmarks/compare.py allreduce --bytes 4 1048576
    python benchmarks/compare.py deep wide --turns 5 --json figures.json

Each figure is the median over the turns. A ratio is the peer's figure over Roundel's, so above 1
Roundel is ahead. "alone" is the same training step with no communication.
"""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from contenders import ALONE, DDP, GLOO, ROUNDEL, Contender
from models import MODELS

WORKLOADS = ["allreduce", *MODELS]

# The medians by figure, then by contender.
Table = dict[str, dict[str, float]]


def take_turns(contenders: Sequence[Contender], script: str, arguments: Sequence[str], ranks: int, turns: int) -> Table:
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for turn in range(turns):
        # The order rotates, so that a machine whose speed drifts favours nobody.
        first = turn % len(contenders)
        for contender in [*contenders[first:], *contenders[:first]]:
            for figure, value in contender.run(script, arguments, ranks).items():
                samples[figure][contender.name].append(value)
    return {
        figure: {name: statistics.median(values) for name, values in row.items()} for figure, row in samples.items()
    }


def measure(workload: str, args: argparse.Namespace) -> Table:
    if workload == "allreduce":
        peers, script, arguments = [GLOO], "allreduce.py", ["--bytes", *map(str, args.bytes)]
    else:
        peers, script, arguments = [DDP, ALONE], "train_step.py", [workload, "--steps", str(args.steps)]
    return take_turns([ROUNDEL, *peers], script, arguments, args.ranks, args.turns)


def print_table(workload: str, table: Table) -> None:
    names = next(iter(table.values()))
    print(f"{workload:<20}" + "".join(f"{name:>22}" for name in names))
    for figure, row in table.items():
        cells = [
            f"{value:,.1f}" if name == ROUNDEL.name else f"{value:,.1f} ({value / row[ROUNDEL.name]:.2f}x)"
            for name, value in row.items()
        ]
        print(f"  {figure:<18}" + "".join(f"{cell:>22}" for cell in cells), flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=f"any of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--ranks", type=int, default=2, help="processes per job")
    parser.add_argument("--turns", type=int, default=3, help="jobs per contender")
    parser.add_argument("--steps", type=int, default=20, help="timed training steps per job")
    parser.add_argument("--bytes", type=int, nargs="+", default=[4, 2**16, 2**20, 2**24, 2**27], help="allreduce sizes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the medians to this file")
    args = parser.parse_args()
    if unknown := [name for name in args.workloads if name not in WORKLOADS]:
        parser.error(f"unknown workload {unknown[0]!r}: choose from {', '.join(WORKLOADS)}")
    if min(args.ranks, args.turns, args.steps) < 1:
        parser.error("--ranks, --turns and --steps must be at least 1")
    if any(nbytes < 4 or nbytes % 4 for nbytes in args.bytes):
        parser.error("--bytes must be positive multiples of 4, the size of a float32")
    return args


def main() -> None:
    args = parse_arguments()
    tables = {}
    for workload in args.workloads:
        tables[workload] = measure(workload, args)
        print_table(workload, tables[workload])
    if args.json:
        args.json.write_text(json.dumps(tables, indent=2) + "\n")


if __name__ == "__main__":
    main()
