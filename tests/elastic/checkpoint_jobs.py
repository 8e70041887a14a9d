"""Running jobs that keep checkpoints in the folder `saved`, and reading what they leave there."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import textwrap

import resumable
import torch

import warm_python
from ranks import HOROVODRUN

HEADER = """
import os, signal, sys, time
import torch
from torch import nn, optim
import horovod.torch as hvd
hvd.init()
torch.manual_seed(0)

def once(name):
    "Whether this rank has not come by here before, in this job or an earlier one."
    is_first = not os.path.exists(f"{name}-{hvd.rank()}")
    open(f"{name}-{hvd.rank()}", "w").close()
    return is_first

def die():
    os.kill(os.getpid(), signal.SIGKILL)
"""

# Its argument is the number of steps. What is put before it may define `values`, `wrapping` and the two hooks.
_COUNTING = """
values, wrapping = {}, {}
def before_commit(state): pass
def after_commit(state): pass
%s
model = nn.Linear(2, 2)
optimizer = hvd.DistributedOptimizer(optim.Adam(model.parameters(), 0.01), model.named_parameters(), **wrapping)
state = hvd.elastic.TorchState(model, optimizer, step=0, **values)

@hvd.elastic.run
def train(state):
    print("starts at step", state.step, "with", model.weight.sum().item())
    while state.step < int(sys.argv[1]):
        optimizer.zero_grad()
        model(torch.ones(2) + hvd.rank()).square().sum().backward()
        optimizer.step()
        state.step += 1
        before_commit(state)
        state.commit()
        after_commit(state)

train(state)
print("ends with", model.weight.sum().item())
"""

# Each commit is written, since a signal asks for it.
WRITES_EVERY_COMMIT = """
def before_commit(state):
    os.kill(os.getpid(), signal.SIGUSR1)
"""


def counting(*set_ups):
    return _COUNTING % "\n".join(map(textwrap.dedent, set_ups))


def elastic(ranks):
    return f"--min-np 1 -H {','.join(f'127.0.0.{number + 1}:1' for number in range(ranks))}"


@contextlib.contextmanager
def _launched(folder, ranks, flags, command, variables=None):
    flags = ["-np", str(ranks), "--checkpoint-dir", "saved", *shlex.split(flags)]
    with open(folder / "output", "w") as output:
        job = subprocess.Popen(
            [*HOROVODRUN, *flags, *warm_python.command(), *map(str, command)],
            cwd=folder,
            env=os.environ | {"OMP_NUM_THREADS": "1"} | (variables or {}),
            stdout=output,
            stderr=output,
        )
    try:
        yield job
    finally:
        job.kill()
        job.wait()
        print(output_of(folder))


def _finish(folder, launched, fails):
    with launched as job:
        code = job.wait(120)
    assert bool(code) == fails, f"the exit code is {code}"
    return output_of(folder)


def output_of(folder):
    return (folder / "output").read_text()


def start(folder, source, *arguments, ranks=1, flags="", variables=None):
    (folder / "job.py").write_text(HEADER + textwrap.dedent(source))
    return _launched(folder, ranks, flags, ["job.py", *arguments], variables)


def run(folder, source, *arguments, fails=False, **options):
    """Run `source` after HEADER, and return the job's output."""
    return _finish(folder, start(folder, source, *arguments, **options), fails)


def start_resumable(folder, ranks=2, flags="", **options):
    return _launched(folder, ranks, flags, [resumable.__file__, json.dumps(options)])


def run_resumable(folder, *arguments, fails=False, **options):
    return _finish(folder, start_resumable(folder, *arguments, **options), fails)


def first_step(output):
    return int(re.search(r"starts at step (\d+)", output)[1])


def checkpoints(folder):
    return sorted(path.parent for path in (folder / "saved").glob("checkpoint-*/rank-0.json") if not path.parent.suffix)


def saved_steps(folder):
    return [torch.load(path / "rank-0.pt", weights_only=True)["values"]["step"] for path in checkpoints(folder)]


def contents(folder):
    return {path: path.read_bytes() for path in (folder / "saved").glob("checkpoint-*/*")}


def result_of(folder):
    return torch.load(folder / "result.pt", weights_only=True)


def audit_samples(folder):
    """Check that the jobs of resumable.py have trained each sample once in each epoch."""
    result = result_of(folder)
    tally = result["model"]["tally"]
    assert tally.min() >= result["epoch"] and tally.sum() == result["epoch"] * resumable.SAMPLES + result["padding"]
    assert {state["step"].item() for state in result["optimizer"]["optimizer"]["state"].values()} == {result["step"]}
