"""With two GPUs these run on NCCL, and with one they are staged through the CPU."""

import pytest
import torch
from reference import assert_matches_one_process, fit, mlp
from torch import nn, optim

import horovod.torch as hvd
from horovod._core.process_sets import engine_of
from horovod._core.transport.nccl import Nccl
from horovod._core.transport.staged import Staged
from ranks import GLOO2, SHM2, Job, on_ranks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
JOBS = (Job(2, "auto", "always"), GLOO2)


def own_gpu():
    device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def keep_busy(device):
    square = torch.ones(4096, 4096, device=device)
    for _ in range(20):
        square @ square


@on_ranks(SHM2)
def test_nccl_is_chosen_when_each_rank_has_its_own_gpu():
    device = own_gpu()
    hvd.allreduce(torch.ones(1, device=device))
    transport = engine_of(hvd.global_process_set).channels.transport(device)
    assert isinstance(transport, Nccl if torch.cuda.device_count() > 1 else Staged)


@on_ranks(SHM2)
def test_nccl_on_a_single_gpu():
    device, meeting = own_gpu(), engine_of(hvd.global_process_set).channels._meeting
    nccl = Nccl(meeting.among([hvd.rank()], f"alone{hvd.rank()}"))
    source, targets = torch.arange(4.0, device=device), torch.zeros(4, 4, device=device)
    nccl.allreduce(source, targets[0], hvd.Sum)
    nccl.allgather(source, targets[1], [4])
    nccl.alltoall(source, targets[2], [[4]])
    nccl.reducescatter(source, targets[3], [4], hvd.Sum)
    nccl.broadcast(source, 0)
    assert targets.tolist() == [[0, 1, 2, 3]] * 4
    nccl.close()


@on_ranks(*JOBS)
@pytest.mark.parametrize("dtype", [torch.int16, torch.int64, torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_collectives_agree_with_the_cpu(dtype):
    mine = (torch.arange(12).view(4, 3) + 2 * hvd.rank()).to(dtype)
    for collective in (
        hvd.allreduce,
        hvd.allgather,
        hvd.alltoall,
        hvd.reducescatter,
        lambda each: hvd.allreduce(each.T, op=hvd.Max),
        lambda each: hvd.allgather(each[: 1 + hvd.rank()]),
        lambda each: hvd.broadcast(each, 1),
        lambda each: hvd.grouped_allreduce([each, each[0]], op=hvd.Sum)[1],
    ):
        torch.testing.assert_close(collective(mine.to(own_gpu())), collective(mine).to(own_gpu()))


@on_ranks(*JOBS)
def test_an_operation_is_ordered_against_the_callers_stream():
    device = own_gpu()
    with torch.cuda.stream(torch.cuda.Stream(device)):
        for turn in range(5):
            tensor = torch.zeros(1_000_000, device=device)
            keep_busy(device)
            handle = hvd.allreduce_async(tensor.add_(turn + hvd.rank()), op=hvd.Sum)
            del tensor
            assert (hvd.synchronize(handle) * 2).unique().tolist() == [4 * turn + 2]


@on_ranks(*JOBS)
def test_training_gives_the_weights_of_one_process():
    def loop(wrap, batch):
        model = mlp(4, 300, 300, 1).to(own_gpu())
        optimizer = wrap(optim.Adam(model.parameters(), 0.01), model)

        fit(model, optimizer, lambda step: batch(step).to(own_gpu()), range(3))
        if hasattr(optimizer, "synchronize"):
            hvd.broadcast_optimizer_state(optimizer, 1)
        return fit(model, optimizer, lambda step: batch(step).to(own_gpu()), range(3, 6)).cpu()

    assert_matches_one_process(loop, 1e-7)


@on_ranks(*JOBS)
def test_a_joined_rank_stands_in_on_its_gpu():
    device = own_gpu()
    weight = nn.Parameter(torch.zeros(9, device=device))
    optimizer = hvd.DistributedOptimizer(optim.SGD([weight], 1.0))
    if hvd.rank() == 1:
        weight.sum().backward()
        optimizer.step()
        assert weight.tolist() == [-0.5] * 9 and hvd.allreduce(torch.ones(1, device=device)).item() == 0.5
    assert hvd.join(device.index) == 1


@on_ranks(SHM2)
def test_ranks_that_disagree_on_the_device_are_told():
    with pytest.raises(RuntimeError, match="device is cpu on rank 0 but cuda on rank 1"):
        hvd.allreduce(torch.ones(1, device=own_gpu() if hvd.rank() else "cpu"))
