"""CUDA tensors in a roundel group behave as they do on plain NCCL."""

import contextlib
import copy
import datetime
import threading
import time

import pytest
import torch
import torch.distributed as dist
from groups import needs_the_back_end
from torch import nn
from torch.testing import assert_close

import horovod.torch as hvd
import simgpu
from horovod import _torch_private
from ranks import Job, on_ranks

pytestmark = needs_the_back_end
# With the default transport, as a script that only changes the name of its back end has it.
GPU2, GPU3 = (Job(size, "auto", "always", device="cuda") for size in (2, 3))


def own_gpu():
    return torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())


@contextlib.contextmanager
def group_on_gpu(backend="roundel", **options):
    torch.cuda.set_device(own_gpu())
    dist.init_process_group(backend, **options)
    dist.all_reduce(ones())  # The first call waits for the peers, since it makes the communicator.
    torch.cuda.synchronize()
    yield dist.get_rank()
    dist.destroy_process_group()


def ones():
    return torch.ones(4, device="cuda")


def keep_busy(seconds):
    torch.cuda._sleep(int(2e9 * seconds))


def backend_of(group, device):
    return group._get_backend(torch.device(device))


def poll(work):
    while not work.is_completed():
        time.sleep(0.001)


WAITS = {
    "synchronize": lambda _: torch.cuda.synchronize(),
    "is_completed": poll,
    "barrier": lambda _: dist.barrier(),
    "wait": lambda work: work.wait(),
    "future": lambda work: work.get_future().wait(),
}


@pytest.mark.parametrize("wait", WAITS)
@on_ranks(GPU2)
def test_a_result_is_there_after_any_wait_that_nccl_allows(wait):
    with group_on_gpu() as rank:
        keep_busy(0.1 * rank)
        work = dist.all_reduce(tensor := ones(), async_op=True)
        WAITS[wait](work)
        assert tensor.tolist() == [2] * 4


@on_ranks(GPU2)
def test_a_call_returns_before_the_peer_has_made_it():
    with group_on_gpu() as rank:
        if rank == 1:
            hvd.barrier()
        dist.all_reduce(tensor := ones())
        if rank == 0:
            hvd.barrier()
        assert tensor.tolist() == [2] * 4


@pytest.mark.gpu(simulated=True)
@on_ranks(GPU2)
def test_a_call_is_one_launch_from_the_calling_thread_with_the_scripts_options():
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    with group_on_gpu(pg_options=options, timeout=datetime.timedelta(seconds=77)):
        known = len(simgpu.nccl_launches())
        work = dist.all_reduce(ones(), async_op=True)
        (launch,) = simgpu.nccl_launches()[known:]
        work.wait()
        assert (launch.kind, launch.thread_id) == ("ncclAllReduce", threading.get_native_id()) and launch.priority < 0
        backend = backend_of(dist.group.WORLD, "cuda")
        assert type(backend) is dist.ProcessGroupNCCL and backend.options._timeout.total_seconds() == 77


@on_ranks(GPU2)
def test_a_callback_runs_on_the_ranks_own_gpu():
    with group_on_gpu():
        future = dist.all_reduce(ones(), async_op=True).get_future().then(lambda _: torch.zeros(1, device="cuda"))
        assert future.wait().device == own_gpu()


@pytest.mark.parametrize(
    ("name", "cpu", "cuda"),
    [
        ("roundel", "roundel", "nccl"),
        ("cpu:roundel,cuda:nccl", "roundel", "nccl"),
        ("cuda:nccl,cpu:roundel", "roundel", "nccl"),
        ("cpu:gloo,cuda:roundel", "gloo", "nccl"),
        ("cpu:roundel,cuda:gloo", "roundel", "gloo"),
    ],
)
@on_ranks(GPU2)
def test_each_device_gets_the_back_end_that_was_named_for_it(name, cpu, cuda):
    with group_on_gpu(name) as rank:
        assert [backend_of(dist.group.WORLD, device).name() for device in ("cpu", "cuda")] == [cpu, cuda]
        for device in ("cpu", "cuda"):
            dist.all_reduce(tensor := torch.full((2,), rank + 1.0, device=device))
            assert tensor.tolist() == [3, 3]
        dist.all_gather_object(found := [None, None], rank)
        dist.barrier()
        assert found == [0, 1]


@on_ranks(GPU2)
def test_every_collective_waits_for_the_kernels_that_write_its_input():
    def late_input():
        tensor = torch.zeros(2, 3, device="cuda")
        keep_busy(0.01)
        return tensor.add_(rank + 1)

    with group_on_gpu() as rank:
        parts = [torch.full((2, 3), float(value), device="cuda") for value in (1, 2)]
        whole, row, mixed = (torch.empty(shape, device="cuda") for shape in ((4, 3), (3,), (2, 3)))
        dist.all_gather_into_tensor(whole, late_input())
        assert_close(whole, torch.cat(parts))
        dist.reduce_scatter_tensor(row, late_input(), async_op=True).wait()
        assert_close(row, sum(parts)[0])
        dist.all_to_all_single(mixed, late_input())
        assert_close(mixed, whole[1:3])
        dist.all_gather(gathered := [late_input(), late_input()], late_input())
        assert_close(gathered, parts)
        dist.broadcast(tensor := late_input(), 1)
        assert_close(tensor, parts[1])
        dist.reduce(tensor := late_input(), 0)
        assert_close(tensor, parts[1] if rank else sum(parts))
        pair = [dist.P2POp(dist.isend, late_input(), 1 - rank), dist.P2POp(dist.irecv, mixed, 1 - rank)]
        for work in dist.batch_isend_irecv(pair):
            work.wait()
        assert_close(mixed, parts[1 - rank])
        (dist.recv if rank else dist.send)(tensor := late_input(), 1 - rank)
        assert_close(tensor, parts[0])
        with dist._coalescing_manager(device=own_gpu()):
            dist.broadcast(first := late_input(), 0)
            dist.broadcast(second := late_input(), 1)
        assert_close([first, second], parts)


@pytest.mark.gpu(count=3)
@pytest.mark.parametrize("has_device_id", [False, True])
@on_ranks(GPU3)
def test_smaller_groups_have_both_devices(has_device_id):
    from torch.distributed.device_mesh import init_device_mesh

    with group_on_gpu(**{"device_id": own_gpu()} if has_device_id else {}) as rank:
        assert dist.group.WORLD.bound_device_id == (own_gpu() if has_device_id else None)
        groups = [(3, dist.new_group([0, 1, 2])), (2, dist.new_group([0, 2]))][: 1 if rank == 1 else 2]
        groups.append((1, init_device_mesh("cuda", (3, 1), mesh_dim_names=("across", "alone")).get_group("alone")))
        if has_device_id:
            groups.append((1 if rank == 0 else 2, dist.split_group(split_ranks=[[0], [1, 2]])))
        for size, group in groups:
            for device in ("cuda", "cpu"):
                dist.all_reduce(tensor := torch.ones(2, device=device), group=group)
                assert tensor.tolist() == [size, size]


def two_models():
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(4, 50), nn.Tanh(), nn.Linear(50, 2)).to("cuda", torch.float64)
    return alone, copy.deepcopy(alone)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
@on_ranks(GPU2)
def test_a_wrapped_model_gets_the_gradients_of_one_process(wrapper):
    from torch.distributed.fsdp import fully_shard

    with group_on_gpu() as rank:
        alone, model = two_models()
        if wrapper == "ddp":
            model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001)
        else:
            fully_shard(model[0])
            fully_shard(model)
        for rows in torch.randn(3, 2, 5, 4, dtype=torch.float64).cuda():
            keep_busy(0.01)
            alone(rows).square().mean().backward()
            model(rows[rank]).square().mean().backward()
        found = [weight.grad if wrapper == "ddp" else weight.grad.full_tensor() for weight in model.parameters()]
        assert_close(found, [weight.grad for weight in alone.parameters()])


@on_ranks(GPU2)
def test_a_tensor_is_free_once_its_call_is_waited_for_though_the_gpu_is_behind():
    """FSDP2's peak depends on this. With record_stream, the memory would stay in use until the GPU has caught up."""
    with group_on_gpu():
        before = torch.cuda.memory_stats()["active_bytes.all.current"]
        keep_busy(0.2)
        for is_async in (False, True) * 4:
            work = dist.all_reduce(torch.empty(1 << 18, device="cuda"), async_op=is_async)
            if is_async:
                work.wait()
            del work
        # The log of calls keeps the latest work object, and so one tensor at most.
        assert torch.cuda.memory_stats()["active_bytes.all.current"] - before <= 1 << 20


@on_ranks(GPU2)
def test_a_call_can_be_captured_in_a_cuda_graph():
    with group_on_gpu():
        tensor, graph = ones(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(tensor)
        for _ in range(3):
            graph.replay()
        assert tensor.tolist() == [8] * 4
        del graph


@on_ranks(GPU2)
def test_the_default_group_of_a_horovod_script_takes_cuda_tensors():
    torch.cuda.set_device(own_gpu())
    hvd.init_process_group()
    dist.all_reduce(tensor := ones())
    assert tensor.tolist() == [2] * 4
    assert type(_torch_private.backends_of(dist.group.WORLD)["cuda"]) is dist.ProcessGroupNCCL
    dist.destroy_process_group()


@on_ranks(GPU2)
def test_a_group_made_again_does_not_read_the_keys_of_the_last(tmp_path):
    store = dist.FileStore(str(tmp_path / "store"))
    for _ in range(2):
        torch.cuda.set_device(own_gpu())
        dist.init_process_group("roundel", store=store, rank=hvd.rank(), world_size=2)
        time.sleep(0.2 * (hvd.rank() == 0))  # Rank 1 then looks for NCCL's id before rank 0 has written it.
        dist.all_reduce(tensor := ones())
        assert tensor.tolist() == [2] * 4
        dist.destroy_process_group()
