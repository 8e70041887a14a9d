"""A job whose ranks start in full. Most tests fork theirs from one Python, so they share its hash seed."""

import subprocess
import sys

from ranks import HOROVODRUN

SCRIPT = """
import torch, horovod.torch as hvd
from horovod.torch._gradients.sync import GradientSync

def train(wrap, rows):
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in ("first", "second", "third")}).double()
    optimizer = wrap(torch.optim.Adam(model.parameters(), 0.1), model.named_parameters())
    for step in range(5):
        optimizer.zero_grad()
        sum(model[name](rows).square().mean() for name in set(model) if name != "third" or step % 2).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return model.state_dict()

hvd.init()
assert len(set(hvd.allgather_object(hash("text")))) == 2
handles = {name: hvd.allreduce_async(torch.tensor(len(name)), name=name, op=hvd.Sum) for name in {"a", "bb", "ccc"}}
assert all(hvd.synchronize(handle) == 2 * len(name) for name, handle in handles.items())
rows = torch.arange(8.0).double().view(2, 2, 2)
torch.testing.assert_close(train(hvd.DistributedOptimizer, rows[hvd.rank()]), train(lambda plain, _: plain, rows))

# A hash that differed between the ranks would send every step with an edited gradient down the general path.
weight = torch.nn.Parameter(torch.zeros(1))
optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1.0))
for step in range(3):
    optimizer.zero_grad()
    weight.sum().backward()
    weight.grad.clamp_(max=0.5)
    optimizer.step()
    GradientSync.reduce_in_general = None
assert weight.item() == -1.5
"""


def test_ranks_with_different_hash_seeds_give_the_weights_of_one_process():
    command = ["sh", "-c", 'PYTHONHASHSEED=$((RANK + 1)) exec "$0" -c "$1"', sys.executable, SCRIPT]
    subprocess.run([*HOROVODRUN, "-np", "2", *command], check=True)


def test_a_sampler_without_a_default_group_names_the_call_that_makes_one():
    script = "import torch, horovod.torch as hvd; hvd.init(); torch.utils.data.DistributedSampler([1])"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode and "hvd.init_process_group()" in done.stderr.splitlines()[-1]
