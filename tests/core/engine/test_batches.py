"""Bursts of small asynchronous allreduces are fused, and their bits do not depend on where a burst is cut."""

import random
from unittest import mock

import pytest
import torch

import horovod.torch as hvd
from horovod._core import engine_of
from horovod._core.transport.fusion import Fuser
from ranks import SHM2, SHM3, on_ranks
from waiting import wait_until

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int16)


@on_ranks()
@pytest.mark.parametrize("seed", range(3))
def test_a_burst_has_the_bits_of_blocking_calls(seed):
    shared, own = random.Random(seed), random.Random(seed * 10 + hvd.rank())
    torch.manual_seed(own.getrandbits(32))
    lengths, ops = [1, 2, 7, 1024, 3001, 15000, 20000], [hvd.Sum, hvd.Average, hvd.Max]
    calls = [
        ((torch.randn(shared.choice(lengths)) * 50).to(shared.choice(DTYPES)), shared.choice(ops)) for _ in range(200)
    ]
    expected = [hvd.allreduce(tensor, op=op) for tensor, op in calls]
    order, handles = list(range(len(calls))), {}
    if seed:
        own.shuffle(order)
    for at in order:
        tensor, op = calls[at]
        if own.random() < 0.1:
            tensor = torch.stack([tensor, tensor], dim=1)[:, 0]  # This rank's tensor alone is not contiguous.
        handles[at] = own.choice([hvd.allreduce_async, hvd.allreduce_async_])(tensor, name=f"t{at}", op=op)
    for at, result in enumerate(expected):
        assert torch.equal(hvd.synchronize(handles[at]), result)


@on_ranks(SHM2, SHM3)
def test_requests_that_are_matched_together_share_a_transfer():
    tensors = [torch.full((1024,), float(at)) for at in range(300)]
    with mock.patch.object(Fuser, "move_batch", autospec=True, side_effect=Fuser.move_batch) as move_batch:
        with mock.patch.object(engine_of(hvd.global_process_set), "_start_progress"):  # It could cut the burst.
            hvd.allreduce(tensors[0], op=hvd.Sum)
            handles = [hvd.allreduce_async_(tensor, op=hvd.Sum) for tensor in tensors]
        assert all(hvd.synchronize(handle) is tensor for handle, tensor in zip(handles, tensors, strict=True))
    assert move_batch.call_count == 1
    assert all(tensor.eq(at * hvd.size()).all() for at, tensor in enumerate(tensors))


@on_ranks(SHM2)
@pytest.mark.parametrize("count", [1, 3])
def test_inference_tensors_and_lazy_negations_can_be_reduced_in_place(count):
    hvd.allreduce(torch.ones(4), op=hvd.Sum)
    with torch.inference_mode():
        tensors = [torch.ones(4), torch._neg_view(-torch.ones(4)), torch.ones(4)][:count]
    for each in ([*tensors], [torch._neg_view(-torch.ones(4))]):
        handles = [hvd.allreduce_async_(tensor, op=hvd.Sum) for tensor in each]
        assert [hvd.synchronize(handle).tolist() for handle in handles] == [[2] * 4] * len(each)


@on_ranks()
def test_a_small_request_is_sent_without_a_waiter_and_matches_a_blocking_one():
    for _ in range(2):  # The second call has a plan.
        tensor = torch.ones(8)
        if hvd.rank():
            hvd.allreduce_(tensor, name="mixed", op=hvd.Sum)
        else:
            handle = hvd.allreduce_async_(tensor, name="mixed", op=hvd.Sum)
            wait_until(lambda handle=handle: hvd.poll(handle))
        assert tensor.tolist() == [hvd.size()] * 8


@on_ranks(SHM3)
def test_a_joined_rank_shadows_a_burst():
    hvd.allreduce(torch.ones(8), op=hvd.Sum)
    if hvd.rank():
        handles = [hvd.allreduce_async_(torch.ones(8), op=hvd.Sum) for _ in range(20)]
        assert [hvd.synchronize(handle).tolist() for handle in handles] == [[2] * 8] * 20
    hvd.join()
