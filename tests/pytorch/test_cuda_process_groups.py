"""Horovod's API beside groups of torch.distributed, on CUDA tensors."""

import copy

import pytest
import torch
import torch.distributed as dist
from devices import NCCL2, TWO_RANKS, keep_busy, run_on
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
        keep_busy()
        return tensor.add_(rank + 1)

    parts = [torch.full((2, 3), float(value), device=device) for value in (1, 2)]
    assert_close(dist.all_reduce(late_input(), async_op=True).get_future().wait()[0], sum(parts))
    dist.all_gather_into_tensor(whole := torch.empty(4, 3, device=device), late_input())
    assert_close(whole, torch.cat(parts))
    dist.reduce_scatter_tensor(row := torch.empty(3, device=device), late_input(), async_op=True).wait()
    assert_close(row, sum(parts)[0])
    dist.all_to_all_single(mixed := torch.empty(2, 3, device=device), late_input())
    assert_close(mixed, whole[1:3])
    exchange = [dist.P2POp(dist.isend, late_input(), 1 - rank), dist.P2POp(dist.irecv, mixed, 1 - rank)]
    for work in dist.batch_isend_irecv(exchange):
        work.wait()
    assert_close(mixed, parts[1 - rank])
    dist.destroy_process_group()


@on_ranks(*TWO_RANKS)
def test_ddp_gives_the_gradients_of_one_process():
    hvd.init_process_group()
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(4, 50), nn.Tanh(), nn.Linear(50, 1)).to(own_device(), torch.float64)
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(alone), bucket_cap_mb=0.001)
    for rows in torch.randn(3, 2, 5, 4, dtype=torch.float64).to(own_device()):
        keep_busy()
        alone(rows).square().mean().backward()
        model(rows[hvd.rank()]).square().mean().backward()
    assert_close([each.grad for each in model.parameters()], [each.grad for each in alone.parameters()])
    dist.destroy_process_group()


# Rank 0 reaches each call of torch.distributed while its own operation still waits for rank 1, and rank 1 reaches it
# after that operation has been launched. The lengths tell the calls apart.
MIXED_SCRIPT = """
    import torch.distributed as dist

    {start}
    for length in range(10, 16, 2):
        ours, theirs = (torch.full((each,), 1.0 + hvd.rank(), device=device) for each in (length, length + 1))
        time.sleep(0.1 * hvd.rank())
        handle = hvd.allreduce_async_(ours, op=hvd.Sum)
        time.sleep(0.1 * hvd.rank())
        dist.all_reduce(theirs)
        assert set(hvd.synchronize(handle).tolist() + theirs.tolist()) == {{3}}
    print("launched:", [launch.count for launch in simgpu.nccl_launches() if launch.count >= 10])
    {end}
"""
PLAIN_NCCL = "dist.init_process_group('nccl', f'file://{os.getcwd()}/store', rank=hvd.rank(), world_size=2)"
NEEDS_HOOKS = pytest.mark.skipif(
    not hasattr(dist.ProcessGroup, "register_pre_hook"), reason="PyTorch's own groups take hooks since 2.14"
)


@pytest.mark.gpu(simulated=True)
@pytest.mark.parametrize(
    ("start", "end"),
    [
        pytest.param(PLAIN_NCCL, "dist.destroy_process_group()", id="nccl", marks=NEEDS_HOOKS),
        pytest.param(PLAIN_NCCL, "", id="nccl, never destroyed", marks=NEEDS_HOOKS),
        pytest.param("hvd.init_process_group()", "", id="roundel"),
    ],
)
def test_both_apis_launch_in_the_order_of_the_script(tmp_path, start, end):
    code, output = run_on(NCCL2, tmp_path, MIXED_SCRIPT.format(start=start, end=end))
    assert code == 0 and output.count(f"launched: {list(range(10, 16))}") == 2, output
    assert "Traceback" not in output and "goes ahead" not in output, output
