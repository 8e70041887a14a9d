"""The host time of one dist.all_reduce of a CUDA tensor, on a roundel group and on a plain NCCL group.

    horovodrun -np 2 --no-watch python benchmarks/gpu_launch.py
    python tests/simgpu/run.py horovodrun -np 2 --no-watch python benchmarks/gpu_launch.py

The GPU is kept busy while the calls are made, so that no kernel runs meanwhile. That matters on simulated GPUs, whose
kernels take the host's cores. Without --no-watch, the NCCL group's time includes the hooks that watch it.
"""

from __future__ import annotations

import functools
import time

import torch
import torch.distributed as dist

import horovod.torch as hvd
from turns import take_turns

CALLS = 200
BUSY_CYCLES = 80_000_000  # 40 ms at 2 GHz, which outlasts the calls


def microseconds_a_call(group: dist.ProcessGroup, tensor: torch.Tensor, is_async: bool) -> float:
    hvd.barrier()
    torch.cuda._sleep(BUSY_CYCLES)
    start = time.perf_counter()
    for _ in range(CALLS):
        work = dist.all_reduce(tensor, group=group, async_op=is_async)
        if work is not None:
            work.wait()
    seconds = time.perf_counter() - start
    torch.cuda.synchronize()
    return 1e6 * seconds / CALLS


def main() -> None:
    hvd.init()
    torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
    dist.init_process_group("roundel")
    groups = {"roundel": dist.group.WORLD, "nccl": dist.new_group(backend="nccl")}
    tensor = torch.zeros(1024, device="cuda")
    for title, is_async in (("blocking", False), ("async_op=True, then wait()", True)):
        contenders = {
            name: functools.partial(microseconds_a_call, group, tensor, is_async) for name, group in groups.items()
        }
        times = take_turns(contenders, turns=61, streak=1, warm_up=2)
        if hvd.rank() == 0:
            ours, plain = times["roundel"], times["nccl"]
            print(f"{title}: roundel {ours:.1f} us, nccl {plain:.1f} us, ours / NCCL's {ours / plain:.2f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
