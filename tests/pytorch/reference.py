"""Comparing a distributed loop with the same loop in one plain process."""

import itertools
import os

import torch
from torch import nn

import horovod.torch as hvd


def own_device():
    """The CPU, or in a job on GPUs this rank's GPU, which becomes the current one."""
    if os.environ.get("TEST_DEVICE") != "cuda":
        return torch.device("cpu")
    torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def mlp(*widths):
    layers = [layer for a, b in itertools.pairwise(widths) for layer in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def batches(ranks):
    def rows(step, rank):
        return torch.randn(4, 4, generator=torch.Generator().manual_seed(1000 * step + rank))

    return lambda step: torch.cat([rows(step, rank) for rank in ranks]).to(own_device())


def assert_matches_one_process(loop, tolerance=1e-9, dtype=torch.float64):
    """`loop(wrap, batch)` trains and returns a module. `wrap(optimizer, model, **options)` distributes."""

    def wrap(optimizer, model, **options):
        return hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)

    torch.set_default_dtype(dtype)
    torch.manual_seed(0)
    expected = loop(lambda optimizer, model, **_: optimizer, batches(range(hvd.size()))).state_dict()
    torch.manual_seed(0)
    got = loop(wrap, batches([hvd.rank()])).state_dict()
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
    assert_replicas_identical(got)


def assert_replicas_identical(state):
    first, *others = hvd.allgather_object(state)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0, check_device=False)


def fit(model, optimizer, batch, steps):
    for step in steps:
        optimizer.zero_grad()
        model(batch(step)).square().mean().backward()
        optimizer.step()
    return model


def one_weight(**options):
    weight = nn.Parameter(torch.zeros(1))
    return weight, hvd.DistributedOptimizer(torch.optim.SGD([weight], 1.0), [("weight", weight)], **options)
