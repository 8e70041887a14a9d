"""One rank of a DDP script that loses a worker every 15 s. See useful_time.py.

Under Roundel it is elastic. Under torchrun all ranks start again, from a checkpoint of every step.
"""

import os

import torch
import torch.distributed as dist
from torch import nn

import horovod.torch as hvd
from useful_time import Trial

trial = Trial()


def goes_on() -> bool:
    dist.broadcast(answer := torch.tensor(float(trial.goes_on())), 0)
    return bool(answer)


def step(model: nn.Module, optimizer: torch.optim.Optimizer, batches: int) -> int:
    optimizer.zero_grad()
    trial.work(dist.get_rank(), dist.get_world_size())
    model(torch.randn(8, 256)).square().mean().backward()
    optimizer.step()
    batches += dist.get_world_size()
    if dist.get_rank() == 0:
        trial.note(batches)
    return batches


def with_roundel() -> None:
    hvd.init_process_group()
    model = nn.parallel.DistributedDataParallel(nn.Linear(256, 256))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    @hvd.elastic.run
    def train(state: hvd.elastic.TorchState) -> None:
        while goes_on():
            state.batches = step(model, optimizer, state.batches)
            state.commit()

    train(hvd.elastic.TorchState(model, optimizer, batches=0))


def with_torchrun() -> None:
    # The launcher's store outlives a restart, and still has the addresses of the dead ranks.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    net, file, batches = nn.Linear(256, 256), trial.folder / "checkpoint", 0
    if file.exists():
        weights, batches = torch.load(file)
        net.load_state_dict(weights)
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    while goes_on():
        batches = step(model, optimizer, batches)
        if rank == 0 and trial.saves_itself:
            torch.save((net.state_dict(), batches), file.with_suffix(".new"))
            file.with_suffix(".new").replace(file)
    dist.destroy_process_group()


(with_torchrun if trial.is_under_torchrun else with_roundel)()
