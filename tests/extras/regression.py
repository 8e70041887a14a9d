"""A small model that any number of ranks must train to the weights of one plain process."""

import os
import signal

import torch

import horovod.torch as hvd

STEPS = 6


def rows(count=24):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(count, 4, generator=generator), torch.randn(count, 1, generator=generator)


def network(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).tolist()


def step(model, optimizer, inputs, targets):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(inputs), targets).backward()
    optimizer.step()


def alone():
    optimizer = sgd(model := network())
    for _ in range(STEPS):
        step(model, optimizer, *rows())
    return weights(model)


def _distributed():
    hvd.init()
    model = network(seed=hvd.rank())
    return model, hvd.DistributedOptimizer(sgd(model), model.named_parameters())


def _shard():
    return [each[hvd.rank() :: hvd.size()] for each in rows()]


def together():
    model, optimizer = _distributed()
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    for _ in range(STEPS):
        step(model, optimizer, *_shard())
    return hvd.rank(), hvd.size(), weights(model)


def through_a_kill(log):
    """The last rank of the first generation dies halfway."""
    model, optimizer = _distributed()
    first_size = hvd.size()

    @hvd.elastic.run
    def train(state):
        while state.step < STEPS:
            if state.step == STEPS // 2 and hvd.rank() + 1 == hvd.size() == first_size:
                os.kill(os.getpid(), signal.SIGKILL)
            step(model, optimizer, *_shard())
            state.step += 1
            state.commit()
            if hvd.rank() == 0:
                log(hvd.size())

    train(hvd.elastic.TorchState(model, optimizer, step=0))
    return weights(model)
