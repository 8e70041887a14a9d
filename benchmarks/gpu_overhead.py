"""Roundel's cost in a GPU training step, beside DDP's and beside the same step with no wrapper.

    python benchmarks/gpu_overhead.py
    horovodrun -np 2 --no-watch python benchmarks/gpu_overhead.py --backend nccl
    horovodrun -np 2 --no-watch python benchmarks/gpu_overhead.py --backend gloo

With one rank, Roundel and DDP each reduce on a one-rank NCCL group. Nothing is sent, so what they add to the step is
their own cost. With more ranks, it includes communication. The contenders take turns in the same processes.
"""

from __future__ import annotations

import argparse
import copy
import os
import runpy
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

import horovod.torch as hvd
import models
from turns import take_turns

SYNTHETIC_BENCHMARK = Path(__file__).resolve().parents[1] / "examples" / "synthetic_benchmark.py"


class Workload(NamedTuple):
    model: nn.Module
    batch: torch.Tensor
    uses_adamw_and_clipping: bool = False  # otherwise it uses SGD with momentum


def resnet50(is_tiny: bool) -> Workload:
    width, images, side = (2, 2, 32) if is_tiny else (64, 32, 224)
    build_model = runpy.run_path(str(SYNTHETIC_BENCHMARK))["build_model"]
    return Workload(build_model("resnet50", width), torch.randn(images, 3, side, side))


def transformer(is_tiny: bool) -> Workload:
    """At full size, it has the layers and the embedding of GPT-2 small."""
    depth, width, vocabulary, shape = (2, 64, 100, (2, 8)) if is_tiny else (12, 768, 50304, (16, 512))
    layers = [
        nn.TransformerEncoderLayer(width, width // 64, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
        for _ in range(depth)
    ]
    model = nn.Sequential(nn.Embedding(vocabulary, width), *layers, nn.Linear(width, 1024))
    return Workload(model, torch.randint(vocabulary, shape), uses_adamw_and_clipping=True)


def deep(is_tiny: bool) -> Workload:
    model, shape = models.deep()
    return Workload(model, torch.randn(shape))


WORKLOADS = {each.__name__: each for each in (resnet50, transformer, deep)}


def contender(wrapper: str, workload: Workload, device: torch.device, steps: int) -> Callable[[], float]:
    """A function that trains its own copy of the model for some steps, and returns the milliseconds of one."""
    model, batch = copy.deepcopy(workload.model).to(device), workload.batch.to(device)
    parameters = list(model.parameters())
    if workload.uses_adamw_and_clipping:
        optimizer = torch.optim.AdamW(parameters, 1e-5, fused=True)
    else:
        optimizer = torch.optim.SGD(parameters, 1e-4, momentum=0.9)
    if wrapper == "Roundel":
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    elif wrapper == "DDP":  # with its fastest settings; Roundel does not broadcast buffers either
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
    wait_for_device = getattr(torch, device.type).synchronize

    def train() -> float:
        hvd.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = model(batch).float().square().mean()
            loss.backward()
            if workload.uses_adamw_and_clipping:
                nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
        wait_for_device()  # only here, so that the host may run ahead of the GPU as it does in training
        return 1000 * (time.perf_counter() - start) / steps

    return train


def describe(times: dict[str, float]) -> str:
    alone = times["alone"]
    costs = [f"{name} {times[name] - alone:+.2f} ms ({times[name] / alone:.3f}x)" for name in ("Roundel", "DDP")]
    return f"alone {alone:.2f} ms, {', '.join(costs)}, DDP's step / Roundel's {times['DDP'] / times['Roundel']:.3f}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--backend",
        choices=["nccl", "gloo"],
        help="DDP's. With nccl, the default on a GPU, Roundel uses NCCL too. With gloo, it chooses as usual.",
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries the script on tiny models")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--steps", type=int, default=5, help="in each turn")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA GPU. To try the script without one, pass --device cpu.")
    if args.device == "cpu" and args.backend == "nccl":
        parser.error("--backend nccl needs --device cuda")
    if min(args.turns, args.steps) < 1:
        parser.error("--turns and --steps must be at least 1")
    args.backend = args.backend or ("nccl" if args.device == "cuda" else "gloo")
    return args


def main() -> None:
    args = parse_arguments()
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # older releases lack its replacement
    if args.backend == "nccl":
        os.environ["ROUNDEL_TRANSPORT"] = "nccl"
    hvd.init()  # before DDP's group, which also needs the variables that let NCCL's ranks share a GPU
    device, hardware = torch.device("cpu"), "the CPU"
    if args.device == "cuda":
        device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)
        hardware = torch.cuda.get_device_name(device)
    if hvd.size() == 1:  # it may have no launcher
        dist.init_process_group(args.backend, store=dist.HashStore(), rank=0, world_size=1)
    else:
        dist.init_process_group(args.backend)
    if hvd.rank() == 0:
        print(f"PyTorch {torch.__version__} on {hardware}, job size {hvd.size()}, DDP on {args.backend}")
    for name in args.models:
        torch.manual_seed(0)
        workload = WORKLOADS[name](is_tiny=args.device == "cpu")
        contenders = {each: contender(each, workload, device, args.steps) for each in ("Roundel", "DDP", "alone")}
        times = take_turns(contenders, args.turns, streak=1, warm_up=2)
        if hvd.rank() == 0:
            print(f"{name}: {describe(times)}", flush=True)
    hvd.shutdown()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
