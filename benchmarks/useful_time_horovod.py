"""One rank of an elastic Horovod script that loses a worker every 15 s. See useful_time.py."""

import torch
from torch import nn

import horovod.torch as hvd
from useful_time import Trial

trial = Trial()
hvd.init()
model = nn.Linear(256, 256)
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.01))


@hvd.elastic.run
def train(state: hvd.elastic.TorchState) -> None:
    while hvd.broadcast_object(trial.goes_on()):
        optimizer.zero_grad()
        trial.work(hvd.rank(), hvd.size())
        model(torch.randn(8, 256)).square().mean().backward()
        optimizer.step()
        state.batches += hvd.size()
        if hvd.rank() == 0:
            trial.note(state.batches)
        state.commit()


train(hvd.elastic.TorchState(model, optimizer, batches=0))
