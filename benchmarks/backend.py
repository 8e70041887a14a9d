"""One rank of the benchmark of torch.distributed's own calls, on the roundel back end and on Gloo."""

from __future__ import annotations

import argparse
from collections.abc import Callable

import torch
import torch.distributed as dist

from collectives import size_label
from figures import ROUNDEL, publish
from turns import job, take_turns, timed


def all_reduce(tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
    dist.all_reduce(tensor, group=group)


def round_trip(tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
    """Rank 0 sends to the last rank, which sends back."""
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    for call in (dist.send, dist.recv) if rank == 0 else (dist.recv, dist.send) if rank == last else ():
        call(tensor, last - rank, group)


def measure(call: Callable, nbytes: int, groups: dict[str, dist.ProcessGroup]) -> dict[str, float]:
    pattern = (torch.arange(nbytes // 4) % 251 + dist.get_rank()).float()
    results = {name: pattern.clone() for name in groups}
    for name, group in groups.items():
        call(results[name], group)
    if not torch.equal(*results.values()):
        raise SystemExit(f"Roundel and Gloo differ in {call.__name__} of {size_label(nbytes)}")
    tensor = torch.empty_like(pattern)

    def contender(group: dist.ProcessGroup) -> Callable[[], float]:
        def once() -> float:
            tensor.copy_(pattern)
            return 1e6 * timed(lambda: call(tensor, group))

        return once

    contenders = {name: contender(group) for name, group in groups.items()}
    return take_turns(contenders, turns=5, streak=max(8, min(60, 2**27 // nbytes)), warm_up=2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bytes", type=int, nargs="+", required=True)
    args = parser.parse_args()
    with job():
        groups = {ROUNDEL: dist.new_group(backend="roundel"), "gloo": dist.group.WORLD}
        table = {
            f"{label}, {size_label(nbytes)} (us)": measure(call, nbytes, groups)
            for label, call in {"dist.all_reduce": all_reduce, "send and recv, round trip": round_trip}.items()
            for nbytes in args.bytes
        }
        if dist.get_rank() == 0:
            publish(table)


if __name__ == "__main__":
    main()
