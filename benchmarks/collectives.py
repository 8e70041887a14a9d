"""One rank of the benchmark of blocking collectives on float32. Each rank gives a tensor of the stated size."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import horovod.torch as hvd
from figures import ROUNDEL, publish
from turns import cpu_times, job, take_turns, timed

Collective = Callable[[torch.Tensor], "torch.Tensor | None"]
BURST_PIECES = 256
QUEUED_BYTES = 2**14


def _into(scale: float, collective: Callable[[torch.Tensor, torch.Tensor], object]) -> Collective:
    """Gloo's forms need an output, which Roundel's make for themselves."""

    def run(tensor: torch.Tensor) -> torch.Tensor:
        collective(output := tensor.new_empty(round(len(tensor) * scale)), tensor)
        return output

    return run


def _in_place(collective: Callable[[torch.Tensor], object]) -> Collective:
    return lambda tensor: (collective(tensor), tensor)[1]


def _burst(start: Callable[[torch.Tensor, str], Any], finish: Callable[[Any], object]) -> Collective:
    """An asynchronous allreduce of each of many pieces, as a hand-written optimizer makes."""

    def run(tensor: torch.Tensor) -> None:
        for handle in [start(piece, f"piece {at}") for at, piece in enumerate(tensor.chunk(BURST_PIECES))]:
            finish(handle)

    return _in_place(run)


def _gloos_average(tensor: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(tensor)
    return tensor.div_(dist.get_world_size())


def forms(size: int) -> dict[str, tuple[Collective, Collective]]:
    """Roundel's and Gloo's."""
    return {
        "allreduce": (lambda tensor: hvd.allreduce_(tensor, name="mean"), _gloos_average),
        "broadcast": (lambda tensor: hvd.broadcast_(tensor, 0), _in_place(lambda tensor: dist.broadcast(tensor, 0))),
        "allgather": (hvd.allgather, _into(size, dist.all_gather_into_tensor)),
        "alltoall": (hvd.alltoall, _into(1, dist.all_to_all_single)),
        "reducescatter": (
            lambda tensor: hvd.reducescatter(tensor, op=hvd.Sum),
            _into(1 / size, dist.reduce_scatter_tensor),
        ),
        "burst": (
            _burst(lambda piece, name: hvd.allreduce_async_(piece, name=name, op=hvd.Sum), hvd.synchronize),
            _burst(lambda piece, _: dist.all_reduce(piece, async_op=True), lambda work: work.wait()),
        ),
        "barrier": (_in_place(lambda _: hvd.barrier()), _in_place(lambda _: dist.barrier())),
    }


def size_label(nbytes: int) -> str:
    for unit, scale in (("MiB", 2**20), ("KiB", 2**10)):
        if nbytes % scale == 0:
            return f"{nbytes // scale} {unit}"
    return f"{nbytes} B"


def measure(kind: str, nbytes: int, with_gloo: bool, budget_bytes: int) -> dict[str, float]:
    count = nbytes // 4 + (-(nbytes // 4) % hvd.size() if kind in ("alltoall", "reducescatter") else 0)
    pattern = (torch.arange(count) % 251 + hvd.rank()).float()  # small whole numbers add exactly, in any order
    tensor, (ours, gloos) = torch.empty_like(pattern), forms(hvd.size())[kind]
    if with_gloo and not torch.equal(ours(pattern.clone()), gloos(pattern.clone())):
        raise SystemExit(f"Roundel and Gloo differ in {kind} of {size_label(nbytes)}")

    # A broadcast's root returns before its data has arrived, and so does any rank whose bytes are queued for a link.
    can_return_early = kind == "broadcast" or (hvd.cross_size() > 1 and nbytes >= QUEUED_BYTES)

    def contender(collective: Collective) -> Callable[[], float]:
        def until_all_are_done() -> None:
            collective(tensor)
            hvd.barrier()

        def once() -> float:
            tensor.copy_(pattern)
            return 1e6 * timed(until_all_are_done if can_return_early else lambda: collective(tensor))

        return once

    contenders = {ROUNDEL: contender(ours)} | ({"gloo": contender(gloos)} if with_gloo else {})
    return take_turns(contenders, turns=3, streak=max(2, min(60, budget_bytes // nbytes)), warm_up=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="+")
    parser.add_argument("--bytes", type=int, nargs="+", default=[4])
    parser.add_argument("--budget", type=int, default=2**27, help="the bytes that a contender moves in one turn")
    parser.add_argument("--without-gloo", action="store_true")
    parser.add_argument("--cpu-time", action="store_true", help="also give the CPU time of all ranks together")
    args = parser.parse_args()

    with job(not args.without_gloo):
        table = {}
        for kind in args.kinds:
            for nbytes in args.bytes:
                label = f"{hvd.size()} ranks" if kind == "barrier" else size_label(nbytes)
                table[f"{kind}, {label} (us)"] = measure(kind, nbytes, not args.without_gloo, args.budget)
                if args.cpu_time:
                    table[f"{kind}, {label}, CPU time (us)"] = cpu_times()
        if hvd.rank() == 0:
            publish(table)


if __name__ == "__main__":
    main()
