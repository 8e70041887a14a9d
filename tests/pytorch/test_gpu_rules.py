"""Habits of scripts for GPUs that need no GPU to test, such as hooks on another thread and channels-last models."""

import threading

import pytest
import torch
from reference import assert_matches_one_process, assert_replicas_identical, fit, mlp, one_weight
from torch import nn, optim

import horovod.torch as hvd
from ranks import GLOO2, SHM2, on_ranks


@on_ranks(SHM2)
def test_a_collective_in_a_pass_on_autograds_thread_counts_as_training():
    """Rank 1 blocks in a hook on another thread, as CUDA hooks do, and that must release rank 0's stray pass."""
    weight, optimizer = one_weight()
    if hvd.rank() == 0:
        weight.sum().backward()
        hvd.allreduce(torch.ones(1), name="in a hook")
    else:
        rows = torch.ones(1, requires_grad=True)
        rows.register_hook(lambda gradient: hvd.allreduce(gradient, name="in a hook"))
        thread = threading.Thread(target=rows.sum().backward)
        thread.start()
        thread.join()
    optimizer.step()
    assert weight.item() == -0.5


@on_ranks(SHM2, GLOO2)
@pytest.mark.parametrize("ranks", [(0, 1), (1,)])
def test_channels_last_on_all_ranks_or_on_one(ranks):
    def loop(wrap, batch):
        model = nn.Sequential(nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 3, 2, padding=1), nn.Conv2d(3, 5, 2))
        if hvd.rank() in ranks:
            model.to(memory_format=torch.channels_last)
        return fit(model, wrap(optim.SGD(model.parameters(), 0.1), model), batch, range(3))

    assert_matches_one_process(loop)


@on_ranks(SHM2)
def test_small_buffers_of_unusual_types_are_broadcast():
    for dtype in (torch.uint32, torch.float8_e4m3fn):
        buffers = [torch.full((2, 3), float(hvd.rank())).to(dtype).T for _ in range(3)]
        hvd.broadcast_parameters(buffers, 1)
        assert all(each.float().eq(1).all() for each in buffers)


@on_ranks(SHM2, GLOO2)
def test_roundels_own_tensors_ignore_the_default_device():
    model, rows = mlp(4, 8, 1), torch.randn(4, 4)
    with torch.device("meta"):
        hvd.shutdown()
        hvd.init()
        optimizer = hvd.DistributedOptimizer(optim.SGD(model.parameters(), 0.1, 0.9), model.named_parameters())
        hvd.broadcast_parameters(model.state_dict(), 0)
        fit(model, optimizer, lambda _: rows, range(2))
        hvd.broadcast_optimizer_state(optimizer, 0)
        assert hvd.alltoall(rows, [2, 2])[1].tolist() == [2, 2]
    assert_replicas_identical(model.state_dict())
