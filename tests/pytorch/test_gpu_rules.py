"""What a training step must do on a GPU, as far as CPU tensors can show it."""

import threading
from unittest import mock

import pytest
import torch
from dispatch_counter import count_dispatches
from reference import assert_matches_one_process, assert_replicas_identical, fit, mlp, one_weight
from torch import nn, optim

import horovod.torch as hvd
from horovod.common.exceptions import MismatchError
from horovod.torch._gradients import checksums
from ranks import GLOO2, SHM2, SHM3, on_ranks


def as_if_on_a_gpu():
    hvd.shutdown()
    hvd.init()  # so that no earlier test's edits count
    return mock.patch.object(checksums, "is_slow_to_read", lambda _: True)


def edited_step(weight, optimizer, factor):
    optimizer.zero_grad()
    weight.sum().backward()
    weight.grad.mul_(factor)
    optimizer.step()


@on_ranks(SHM3)
def test_gradients_that_are_edited_alike_stop_being_read_after_three_steps():
    with as_if_on_a_gpu(), mock.patch.object(checksums, "checksum", wraps=checksums.checksum) as reads:
        weight, optimizer = one_weight()
        for _ in range(8 + hvd.rank()):
            edited_step(weight, optimizer, 0.5)
        hvd.join()
    assert reads.call_count == 3 and (hvd.rank() or weight.item() == -4)


@on_ranks(SHM2)
@pytest.mark.parametrize("compression", ["none", "fp16"])
@pytest.mark.parametrize("is_clipped", [False, True])
def test_a_steady_step_reads_nothing_and_adds_no_operation_for_each_tensor(compression, is_clipped):
    def counts(layers, is_distributed):
        model, rows = mlp(*[4] * layers), torch.randn(4, 4)
        optimizer = optim.SGD(model.parameters(), 0.1, foreach=True)
        if is_distributed:
            hvd.DistributedOptimizer(optimizer, compression=getattr(hvd.Compression, compression))
        for _ in range(6):
            with count_dispatches() as counted:
                optimizer.zero_grad()
                model(rows).sum().backward()
                if is_clipped:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=True)
                optimizer.step()
        assert "_local_scalar_dense" not in counted.reads
        return len(counted.operations)

    with as_if_on_a_gpu():
        few, many = (counts(layers, True) - counts(layers, False) for layers in (5, 50))
    assert few == many <= 16


@on_ranks(SHM2)
def test_edits_that_differ_from_the_start_are_averaged_on_a_gpu_too():
    with as_if_on_a_gpu():
        weight, optimizer = one_weight()
        for step in range(8):
            edited_step(weight, optimizer, 1 + 2 * hvd.rank() if step in (0, 7) else 1)
    assert weight.item() == -10


@on_ranks(SHM2)
@pytest.mark.parametrize("is_synchronized", [False, True])
def test_edits_that_begin_to_differ_raise_unless_they_are_synchronized(is_synchronized):
    with as_if_on_a_gpu():
        weight, optimizer = one_weight()
        for _ in range(4):
            edited_step(weight, optimizer, 1)
        if is_synchronized:
            weight.sum().backward()
            weight.grad.fill_(1 + 2 * hvd.rank())
            optimizer.synchronize()
            assert weight.grad.item() == 2
            return
        edited_step(weight, optimizer, 1 + hvd.rank())
        with pytest.raises(MismatchError, match=r"gradient of 'weight' in different ways.*synchronize\(\)"):
            edited_step(weight, optimizer, 1)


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
