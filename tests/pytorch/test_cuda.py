"""Collectives on CUDA tensors, over NCCL and staged through the CPU."""

import time

import pytest
import torch
from devices import NCCL2, THREE_RANKS, TWO_RANKS, keep_busy
from reference import own_device
from torch import nn, optim

import horovod.torch as hvd
import simgpu
from ranks import on_ranks


@on_ranks(*TWO_RANKS)
@pytest.mark.parametrize("dtype", [torch.int16, torch.int64, torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_collectives_agree_with_the_cpu(dtype):
    device, mine = own_device(), (torch.arange(12).view(4, 3) + 2 * hvd.rank()).to(dtype)
    for collective in (
        hvd.allreduce,
        hvd.allgather,
        hvd.alltoall,
        hvd.reducescatter,
        lambda each: hvd.allreduce(each.T, op=hvd.Max),
        lambda each: hvd.allgather(each[: 1 + hvd.rank()]),
        lambda each: hvd.allgather(each[: hvd.rank()]),
        lambda each: hvd.allgather(each[:0]),
        lambda each: hvd.reducescatter(each[:3], op=hvd.Sum),
        lambda each: hvd.reducescatter(each[:1], op=hvd.Sum),
        lambda each: hvd.broadcast(each, 1),
        lambda each: hvd.grouped_allreduce([each, each[0]], op=hvd.Sum)[1],
    ):
        torch.testing.assert_close(collective(mine.to(device)), collective(mine).to(device))


@on_ranks(*TWO_RANKS)
def test_buffers_of_unusual_dtypes_are_broadcast():
    def buffers(rank):
        dtypes = (torch.uint32, torch.float8_e4m3fn, torch.float8_e5m2, torch.bool, torch.complex64)
        return {f"{at} {dtype}": torch.full((3,), 2.0 * rank).to(dtype) for dtype in dtypes for at in range(2)}

    state = {name: tensor.to(own_device()) for name, tensor in buffers(hvd.rank()).items()}
    hvd.broadcast_parameters(state, root_rank=1)
    for name, expected in buffers(1).items():
        assert state[name].cpu().view(torch.uint8).equal(expected.view(torch.uint8)), name


@on_ranks(*TWO_RANKS)
def test_an_operation_is_ordered_against_the_callers_stream():
    device = own_device()
    with torch.cuda.stream(torch.cuda.Stream()):
        for turn in range(5):
            tensor = torch.zeros(1_000_000, device=device)
            keep_busy(10 * (1 + hvd.rank()))
            handle = hvd.allreduce_async(tensor.add_(turn + hvd.rank()), op=hvd.Sum)
            del tensor
            torch.full((1_000_000,), -1.0, device=device)  # which takes the input's memory if that was freed early
            assert (hvd.synchronize(handle) * 2).unique().tolist() == [4 * turn + 2]


@on_ranks(*THREE_RANKS)
def test_overlapping_process_sets_in_different_orders():
    sets = [hvd.add_process_set(ranks) for ranks in ([0, 1], [1, 2], [0, 2])]
    mine = [each for each in sets if each.included()]
    tensor = torch.full((2**18,), float(hvd.rank()), device=own_device())
    for turn in range(20):
        order = mine if (turn + hvd.rank()) % 2 else mine[::-1]
        handles = [hvd.allreduce_async(tensor, name=f"turn {turn}", op=hvd.Sum, process_set=each) for each in order]
        for each, handle in zip(order, handles, strict=True):
            assert hvd.synchronize(handle).unique().tolist() == [sum(each.ranks)]
    for each in sets:
        hvd.remove_process_set(each)


@on_ranks(*TWO_RANKS)
def test_a_joined_rank_stands_in_on_its_device():
    device = own_device()
    weight = nn.Parameter(torch.zeros(9, device=device))
    optimizer = hvd.DistributedOptimizer(optim.SGD([weight], 1.0))
    if hvd.rank() == 1:
        weight.sum().backward()
        optimizer.step()
        assert weight.tolist() == [-0.5] * 9 and hvd.allreduce(torch.ones(1, device=device)).item() == 0.5
    assert hvd.join(device.index) == 1


@on_ranks(*TWO_RANKS)
def test_ranks_that_disagree_on_the_device_are_told():
    with pytest.raises(RuntimeError, match="device is cpu on rank 0 but cuda on rank 1"):
        hvd.allreduce(torch.ones(1, device=own_device() if hvd.rank() else "cpu"))


@on_ranks(*TWO_RANKS)
@pytest.mark.parametrize("call", ["allreduce", "recv", "recv from any rank"])
def test_a_result_may_be_read_from_any_stream_once_poll_is_true(call):
    def start(tensor):
        if call == "allreduce":
            return hvd.allreduce_async_(tensor, op=hvd.Max)
        return hvd.send_async(tensor, 0) if hvd.rank() else hvd.recv_async(tensor, 1 if call == "recv" else None)

    tensor = torch.zeros(1000, device=own_device())
    hvd.synchronize(start(tensor.add_(0)))  # Connecting, and loading a kernel, may wait for the GPU.
    keep_busy(300)
    written = torch.cuda.current_stream().record_event()
    handle = start(tensor.add_(hvd.rank()))
    while not hvd.poll(handle):
        time.sleep(0.001)
    assert written.query()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert tensor.tolist() == [1] * 1000
    hvd.synchronize(handle)


@pytest.mark.gpu(simulated=True)
@on_ranks(NCCL2)
def test_nccls_kernels_run_on_a_high_priority_stream():
    tensor, known = torch.ones(5, device=own_device()), len(simgpu.nccl_launches())
    hvd.allreduce(tensor)
    hvd.synchronize(hvd.allgather_async(tensor))
    (hvd.recv if hvd.rank() else hvd.send)(tensor, 1 - hvd.rank())
    priorities = [launch.priority for launch in simgpu.nccl_launches()[known:]]
    assert len(priorities) >= 3 and max(priorities) < torch.cuda.default_stream().priority


@on_ranks(*TWO_RANKS)
@pytest.mark.parametrize("first", ["send", "recv"])
def test_both_ranks_may_post_the_same_call_first(first):
    device, peer = own_device(), 1 - hvd.rank()
    sent, received = torch.zeros(1000, device=device), torch.zeros(1000, device=device)
    keep_busy()
    calls = [(hvd.send_async, sent.add_(1 + hvd.rank())), (hvd.recv_async, received)]
    for handle in [post(tensor, peer) for post, tensor in (calls if first == "send" else calls[::-1])]:
        hvd.synchronize(handle)
    assert received.tolist() == [1 + peer] * 1000


@on_ranks(NCCL2)
@pytest.mark.parametrize("slow_rank", [0, 1])
def test_a_message_does_not_wait_for_an_earlier_one_in_the_other_direction(slow_rank):
    device, peer = own_device(), 1 - hvd.rank()
    slow, quick = (torch.full((1000,), float(hvd.rank()), device=device) for _ in range(2))
    post_slow, post_quick = (hvd.send_async, hvd.recv_async)[:: 1 if hvd.rank() == slow_rank else -1]
    for post in (post_slow, post_quick):  # Connecting may wait for the GPU.
        hvd.synchronize(post(torch.zeros(1000, device=device), peer))
    torch.cuda.synchronize()
    with torch.cuda.stream(busy := torch.cuda.Stream()):
        keep_busy(1500)
        slow_handle = post_slow(slow, peer)
    hvd.synchronize(post_quick(quick, peer))
    assert quick.tolist() == [1 - slow_rank] * 1000 and not busy.query()
    hvd.synchronize(slow_handle)
    assert slow.tolist() == [slow_rank] * 1000


@on_ranks(*TWO_RANKS)
def test_scatter_and_gather_wait_for_the_kernels_that_write_their_inputs():
    def late_input():
        tensor = torch.zeros(2, device=own_device())
        keep_busy()
        return tensor.add_(hvd.rank() + 1)

    assert hvd.scatter(late_input(), 1).tolist() == [2]
    gathered = hvd.gather(late_input(), 0)
    assert gathered is None if hvd.rank() else gathered.tolist() == [1, 1, 2, 2]
