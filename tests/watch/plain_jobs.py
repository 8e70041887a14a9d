"""Running scripts that never import horovod."""

import inspect
import os
import subprocess
import sys

import warm_python
from ranks import HOROVODRUN

HEADER = """\
import os, signal, sys, time
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


def train(model, optimizer, steps, seed=None, before_step=lambda step, rows: None):
    rows = torch.Generator().manual_seed(dist.get_rank() if seed is None else seed)
    for step in range(steps):
        batch = torch.randn(4, 8, generator=rows).to(next(model.parameters()).device)
        before_step(step, batch)
        optimizer.zero_grad()
        (model(batch) - batch).square().mean().backward()  # the pass
        optimizer.step()


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))


def sharded(model, mesh=None):
    from torch.distributed.fsdp import fully_shard

    mesh = mesh or dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in model[0], model[2], model:
        fully_shard(module, mesh=mesh)
    return model


"""


def run_plain(folder, body, flags="", ranks=2, launcher=None, is_cold=False, **variables):
    """Return the job's exit code and its output."""
    (folder / "job.py").write_text(HEADER + inspect.cleandoc(body) + "\n")
    launcher = launcher or [*HOROVODRUN, "-np", str(ranks), *flags.split()]
    python = [sys.executable] if is_cold else warm_python.command()
    done = subprocess.run(
        [*launcher, *python, "job.py"],
        cwd=folder,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    return done.returncode, done.stdout


def line_of(folder, text):
    """A pattern for the place of the script's line that has this text."""
    lines = (folder / "job.py").read_text().splitlines()
    return rf"job\.py:{next(number for number, line in enumerate(lines, 1) if text in line)}\b"
