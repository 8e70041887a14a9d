"""The torch.distributed back end, and send and recv, on CUDA tensors."""

import copy

import torch
import torch.distributed as dist
from devices import TWO_RANKS, keep_busy
from reference import own_device
from torch import nn
from torch.testing import assert_close

import horovod.torch as hvd
from ranks import on_ranks


@on_ranks(*TWO_RANKS)
def test_calls_wait_for_the_kernels_that_write_their_inputs():
    hvd.init_process_group()
    device, rank = own_device(), hvd.rank()

    def late_input():
        tensor = torch.zeros(2, 3, device=device)
        keep_busy(device)
        return tensor.add_(rank + 1)

    parts = [torch.full((2, 3), float(value), device=device) for value in (1, 2)]
    assert_close(dist.all_reduce(late_input(), async_op=True).get_future().wait()[0], sum(parts))
    dist.all_gather_into_tensor(whole := torch.empty(4, 3, device=device), late_input())
    assert_close(whole, torch.cat(parts))
    dist.reduce_scatter_tensor(row := torch.empty(3, device=device), late_input(), async_op=True).wait()
    assert_close(row, sum(parts)[0])
    dist.all_to_all_single(mixed := torch.empty(2, 3, device=device), late_input())
    assert_close(mixed, whole[1:3])
    sent = dist.isend(late_input(), 1 - rank)
    dist.recv(mixed, 1 - rank)
    sent.wait()
    assert_close(mixed, parts[1 - rank])
    assert_close(hvd.scatter(late_input(), 1), parts[1][:1])
    assert_close(hvd.gather(late_input(), 0), None if rank else whole)
    dist.destroy_process_group()


@on_ranks(*TWO_RANKS)
def test_ddp_gives_the_gradients_of_one_process():
    hvd.init_process_group()
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(4, 50), nn.Tanh(), nn.Linear(50, 1)).to(own_device(), torch.float64)
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(alone), bucket_cap_mb=0.001)
    for rows in torch.randn(3, 2, 5, 4, dtype=torch.float64).to(own_device()):
        keep_busy(own_device())
        alone(rows).square().mean().backward()
        model(rows[hvd.rank()]).square().mean().backward()
    assert_close([each.grad for each in model.parameters()], [each.grad for each in alone.parameters()])
    dist.destroy_process_group()
