"""Every collective of torch.distributed on the roundel back end, beside what one process computes from all inputs."""

import datetime
import functools
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from groups import default_group, needs_the_back_end
from torch.distributed import _functional_collectives as functional

import horovod.torch as hvd
from horovod._core import Allreduce
from horovod.common.exceptions import ArgumentError, MismatchError, StallError
from ranks import GLOO2, HOSTS3, SHM2, SHM3, on_ranks

pytestmark = needs_the_back_end

OPS = dist.ReduceOp
FOLDS = {OPS.SUM: torch.add, OPS.PRODUCT: torch.mul, OPS.MIN: torch.minimum, OPS.MAX: torch.maximum}
BITWISE = {OPS.BAND: torch.bitwise_and, OPS.BOR: torch.bitwise_or, OPS.BXOR: torch.bitwise_xor}


def inputs(size, *shape, dtype=torch.float32):
    """Every rank's tensor. Small whole numbers add exactly in any order."""
    return [torch.randint(0, 5, shape, generator=torch.Generator().manual_seed(r)).to(dtype) for r in range(size)]


def call(collective, is_async, *arguments, **options):
    work = collective(*arguments, **options, async_op=is_async)
    assert work.wait() and work.is_completed() if is_async else work is None


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@on_ranks()
def test_reductions_with_every_op():
    with default_group() as (rank, size):
        cases = [(op, dtype) for op in FOLDS for dtype in (torch.float32, torch.bfloat16, torch.int16, torch.bool)]
        cases += [(op, dtype) for op in BITWISE for dtype in (torch.int64, torch.bool)] + [(OPS.SUM, torch.cfloat)]
        for number, (op, dtype) in enumerate(cases):
            parts, is_async = inputs(size, size, 7000 if number % 3 else 3, dtype=dtype), bool(number % 2)
            expected = functools.reduce((FOLDS | BITWISE)[op], parts)
            call(dist.all_reduce, is_async, tensor := parts[rank].clone(), op)
            same(tensor, expected)
            call(dist.reduce, is_async, tensor := parts[rank].clone(), size - 1, op)
            same(tensor, expected if rank == size - 1 else parts[rank])
            call(dist.reduce_scatter_tensor, is_async, tensor := torch.empty_like(expected[0]), parts[rank], op)
            same(tensor, expected[rank])
            call(dist.reduce_scatter, is_async, tensor.zero_(), list(parts[rank]), op)
            same(tensor, expected[rank])
        dist.all_reduce(mean := torch.full((3,), float(rank)), OPS.AVG)
        assert mean.tolist() == [(size - 1) / 2] * 3
        dist.all_reduce(scaled := torch.ones(3), dist._make_nccl_premul_sum(0.5))
        assert scaled.tolist() == [size / 2] * 3
        dist.all_reduce(sparse := torch.eye(size)[rank].to_sparse())
        same(sparse.to_dense(), torch.ones(size))


@on_ranks()
@pytest.mark.parametrize("is_async", [False, True])
def test_collectives_that_move_tensors(is_async):
    with default_group() as (rank, size):
        for width in (0, 3, 100_000):
            parts = inputs(size, size, width)
            own = parts[rank].T.contiguous().T  # Neither inputs nor outputs need be contiguous.

            def empty(like=own):
                return torch.full_like(like, -1)

            call(dist.broadcast, is_async, tensor := own.clone(), 1)
            same(tensor, parts[1])
            call(dist.all_gather, is_async, outputs := [empty() for _ in parts], own)
            same(outputs, parts)
            call(dist.all_gather_into_tensor, is_async, whole := torch.empty(width, size * size).T, own)
            same(whole, torch.cat(parts))
            call(dist.gather, is_async, own, outputs := [empty() for _ in parts] if rank == 1 else None, 1)
            same(outputs, parts if rank == 1 else None)
            call(dist.scatter, is_async, tensor := empty(), parts if rank == 1 else None, 1)
            same(tensor, parts[rank])
            call(dist.all_to_all_single, is_async, tensor := empty(), own)
            same(tensor, torch.stack([part[rank] for part in parts]))
            call(dist.all_to_all, is_async, outputs := [empty(own[0]) for _ in parts], list(own))
            same(outputs, [part[rank] for part in parts])
            call(dist.barrier, is_async)


@on_ranks()
def test_uneven_and_overlapping_tensors():
    with default_group() as (rank, size):
        parts = [torch.full((r, 2), float(r)) for r in range(size)]
        dist.all_gather(outputs := [torch.empty_like(part) for part in parts], parts[rank])
        same(outputs, parts)
        dist.reduce_scatter(mine := torch.empty_like(parts[rank]), parts)
        same(mine, parts[rank] * size)
        received = torch.empty(rank * size, 2)
        dist.all_to_all_single(received, torch.cat(parts) + 10 * rank, [rank] * size, list(range(size)))
        same(received, torch.cat([parts[rank] + 10 * sender for sender in range(size)]))

        rows = inputs(size, size, 200_000)
        whole = rows[rank].clone()
        dist.all_gather_into_tensor(whole, whole[rank])
        same(whole, torch.stack([each[r] for r, each in enumerate(rows)]))
        whole = rows[rank].clone()
        dist.reduce_scatter_tensor(whole[0], whole)
        same(whole[0], sum(rows)[rank])
        dist.broadcast(scalar := torch.zeros(1) if rank else torch.tensor(4.0), 0)
        assert scalar.item() == 4


@on_ranks(SHM2, HOSTS3)
def test_calls_on_one_tensor_take_effect_in_order():
    with default_group() as (_, size):
        for _ in range(20):
            tensor = torch.ones(2)
            works = [dist.all_reduce(tensor, async_op=True) for _ in range(3)]
            works.append(dist.broadcast(tensor, 1, async_op=True))
            dist.all_reduce(tensor)
            assert all(work.wait() for work in works) and tensor.tolist() == [size**4] * 2


@on_ranks(SHM2)
def test_a_call_sees_the_result_of_one_that_ends_while_it_is_being_built():
    with default_group() as (rank, size):
        dist.all_reduce(tensor := torch.ones(2))
        if rank:
            hvd.barrier()
        earlier, build = dist.all_reduce(tensor, async_op=True), Allreduce.__init__

        def build_slowly(*arguments):
            build(*arguments)
            if not rank:
                hvd.barrier()
            earlier.wait()

        if rank:
            earlier.wait()
        with mock.patch.object(Allreduce, "__init__", build_slowly):
            dist.all_reduce(tensor)
        assert tensor.tolist() == [size**3] * 2


@on_ranks(SHM2)
def test_a_sparse_tensor_refuses_ops_that_it_would_take_for_a_sum():
    with default_group():
        for tensor, op in [(torch.tensor([1, 0]), OPS.BOR), (torch.ones(2), dist._make_nccl_premul_sum(0.5))]:
            with pytest.raises(ArgumentError, match="only a plain sum or average"):
                dist.all_reduce(tensor.to_sparse(), op)


@on_ranks(SHM2, SHM3)
@pytest.mark.parametrize("length", [5, 2**18])
def test_a_scaled_reduce_scatter_whose_result_is_all_on_one_rank(length):
    with default_group() as (rank, size):
        parts = [*[torch.empty(0)] * (size - 1), torch.full((length,), 10.0**rank)]
        dist.reduce_scatter(output := torch.empty_like(parts[rank]), parts, dist._make_nccl_premul_sum(2.0))
        assert torch.equal(output, torch.full_like(output, 2 * sum(10**each for each in range(size))))


@on_ranks(SHM2)
def test_calls_on_one_sparse_tensor_take_effect_in_order():
    with default_group() as (rank, size):
        if rank:
            hvd.barrier()
        tensor = torch.eye(size)[rank].to_sparse()
        works = [dist.all_reduce(tensor, async_op=True)]
        if rank:
            works[0].wait()
        works.append(dist.all_reduce(tensor, async_op=True))
        if not rank:
            hvd.barrier()
        assert all(work.wait() for work in works) and tensor.to_dense().tolist() == [size] * size


@on_ranks(SHM3, GLOO2)
def test_coalesced_object_and_functional_forms():
    with default_group() as (rank, size), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        parts, world = inputs(size, size, 2), dist.group.WORLD
        dist.all_reduce_coalesced(tensors := [parts[rank].clone(), torch.ones(5)])
        same(tensors, [sum(parts), torch.full((5,), float(size))])
        outputs = [[torch.empty(size, 2), torch.empty(1)] for _ in parts]
        dist.all_gather_coalesced(outputs, [parts[rank], torch.tensor([float(rank)])])
        same(outputs, [[part, torch.tensor([float(r)])] for r, part in enumerate(parts)])
        for device in (None, torch.device("cpu")):
            wholes = [torch.empty(size * size, 2), torch.empty(size)]
            with dist._coalescing_manager(device=device, async_ops=True) as manager:
                dist.all_gather_into_tensor(wholes[0], parts[rank])
                dist.all_gather_into_tensor(wholes[1], torch.ones(1))
            manager.wait()
            same(wholes, [torch.cat(parts), torch.ones(size)])

        dist.all_gather_object(names := [None] * size, "x" * rank)
        assert names == ["x" * r for r in range(size)]
        dist.broadcast_object_list(values := [{"rank": rank}], 1)
        assert values == [{"rank": 1}]
        dist.gather_object(rank, found := [None] * size if rank == 0 else None)
        assert found == (list(range(size)) if rank == 0 else None)
        dist.scatter_object_list(values, names)
        assert values == ["x" * rank]

        total = functional.all_reduce(parts[rank], "sum", world)
        same(functional.all_gather_tensor(parts[rank], 0, world) + 0, torch.cat(parts))
        same(functional.reduce_scatter_tensor(parts[rank], "sum", 0, world)[0], sum(parts)[rank])
        same(functional.all_to_all_single(parts[rank], None, None, world) + 0, torch.stack([p[rank] for p in parts]))
        same(functional.broadcast(parts[rank], 1, world) + 0, parts[1])
        dist.all_reduce(total)
        same(total + 0, sum(parts) * size)


@on_ranks(SHM3, GLOO2)
def test_asynchronous_work_returns_before_the_peers_call_and_its_future_completes_by_itself():
    with default_group() as (rank, size):
        tensor = torch.ones(3)
        if rank == 0:
            work = dist.all_reduce(tensor, async_op=True)
            future = work.get_future().then(lambda done: done.value()[0] * 2)
            assert not work.is_completed() and not future.done()
            with pytest.raises(RuntimeError, match=r"Timed out after 0\.01 s in unnamed allreduce"):
                work.wait(datetime.timedelta(milliseconds=10))
        hvd.barrier()
        if rank:
            future = dist.all_reduce(tensor, async_op=True).get_future().then(lambda done: done.value()[0] * 2)
        assert torch.futures.wait_all([future])[0].tolist() == [2 * size] * 3


@on_ranks(SHM3)
def test_callbacks_match_their_collectives_in_whatever_order_they_run():
    def reduce_again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    with default_group() as (rank, size):
        futures = [dist.all_reduce(torch.tensor([float(n)]), async_op=True).get_future() for n in range(4)]
        chained = {n: futures[n].then(reduce_again) if rank == 0 else None for n in range(4)}
        for n in range(4) if rank == 1 else reversed(range(4)) if rank else ():
            chained[n] = futures[n].then(lambda done: dist.all_reduce(done.value()[0], async_op=True).get_future())
        results = [future.wait() if rank == 0 else future.wait().wait()[0] for _, future in sorted(chained.items())]
        assert [each.item() for each in results] == [n * size * size for n in range(4)]


@on_ranks(SHM3)
def test_a_callback_may_reduce_across_the_groups_of_its_futures():
    with default_group() as (rank, _):
        own = [dist.new_group([0]), dist.new_group([1, 2])][rank > 0]
        future = dist.all_reduce(tensor := torch.ones(1), group=own, async_op=True).get_future()
        future.then(lambda _: dist.all_reduce(tensor)).wait()
        assert tensor.item() == 5
        if rank == 1:
            with pytest.raises(RuntimeError, match="rank 2 has exited or shut down"):
                own.monitored_barrier()
        dist.destroy_process_group(own)
        dist.barrier()


@on_ranks(SHM3, HOSTS3)
def test_subgroups_count_ranks_within_themselves():
    with default_group() as (rank, _):
        outer = dist.new_group([0, 2])
        if rank != 1:
            dist.broadcast(tensor := torch.tensor([rank]), 2, outer)
            assert tensor.item() == 2 and dist.get_backend(outer) == "roundel"
            dist.destroy_process_group(outer)
        if rank:
            local = dist.new_group([1, 2], use_local_synchronization=True)
            dist.all_gather_object(found := [None, None], rank, local)
            assert found == [1, 2]
        dist.barrier()


@on_ranks(SHM3, GLOO2)
def test_ranks_that_disagree_all_raise_and_the_group_stays_usable():
    with default_group() as (rank, size):
        odd, even = torch.ones((2, 3) if rank else (3, 2)), torch.ones(size, 2)
        calls = {
            r"shape is \[3, 2\] on rank 0": lambda: dist.all_reduce(odd),
            "dtype is int64 on rank 0": lambda: dist.broadcast(even if rank else even.long(), 0),
            "root rank is 0 on rank 0": lambda: dist.reduce(even, rank),
            "op is BOR on rank 0": lambda: dist.all_reduce(even.long(), OPS.SUM if rank else OPS.BOR),
            r"on rank 1 of the group, the output has shape \[7\]": lambda: dist.all_gather_into_tensor(
                torch.empty(7 if rank == 1 else size), torch.ones(1)
            ),
            r"on rank 0 of the group, the input is float32 of shape \[3, 2\]": lambda: dist.all_gather(
                [torch.empty(2, 3) for _ in range(size)], odd
            ),
            "on rank 1 of the group, the output is torch.float64": lambda: dist.reduce_scatter_tensor(
                torch.empty(2, dtype=torch.float64 if rank == 1 else torch.float32), even
            ),
            r"rank 1 of the group sends float32 of shape \[2, 3\] to rank 0, which expects": lambda: dist.gather(
                odd, None if rank else [odd.clone() for _ in range(size)]
            ),
            r"shape is \[3, 2\]": lambda: dist.all_reduce(odd, async_op=True).get_future().wait(),
            "disagree": lambda: torch.futures.wait_all([dist.all_reduce(odd, async_op=True).get_future()]),
        }
        for words, collective in calls.items():
            with pytest.raises(RuntimeError if words == "disagree" else MismatchError, match=words):
                collective()
        dist.all_reduce(even)
        same(even, torch.full((size, 2), float(size)))


@on_ranks(SHM2)
def test_what_is_not_supported_names_the_call():
    with default_group():
        calls = {
            "allreduce cannot take the Max of a torch.uint16": lambda: dist.all_reduce(
                torch.ones(1, dtype=torch.uint16), OPS.MAX
            ),
            "allreduce can use ReduceOp.BOR only on integers": lambda: dist.all_reduce(torch.ones(1), OPS.BOR),
            "broadcast needs a dense tensor": lambda: dist.broadcast(torch.ones(1).to_sparse(), 0),
            "all_reduce takes one tensor": lambda: dist.group.WORLD.allreduce([torch.ones(1), torch.ones(1)]),
            "all_to_all_single cannot split": lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3)),
            "all_gather needs a list of 2": lambda: dist.all_gather([torch.ones(1)], torch.ones(1)),
        }
        for words, collective in calls.items():
            with pytest.raises(ArgumentError, match=words):
                collective()


@on_ranks(SHM3, GLOO2)
def test_timeouts_name_the_operation_and_the_late_rank():
    with default_group() as (rank, _):
        brief = datetime.timedelta(seconds=0.2)
        # Older releases of PyTorch pass the function's call on only to Gloo.
        (dist if torch.__version__ >= "2.14" else dist.group.WORLD).monitored_barrier()
        if rank != 1:
            with pytest.raises(RuntimeError, match=r"rank 1 failed to pass monitored_barrier in 0\.2 s"):
                dist.group.WORLD.monitored_barrier(brief if rank == 0 else datetime.timedelta(seconds=60))
        dist.barrier()
        group = dist.new_group()
        group.set_timeout(brief)
        if rank == 0:
            with pytest.raises(StallError, match=r"(?s)Timed out after 0\.2 s in unnamed allreduce.*rank +host +doing"):
                dist.all_reduce(torch.ones(1), group=group)
        dist.barrier()


@on_ranks(SHM2)
def test_the_callbacks_of_two_groups_are_matched_with_their_own():
    def reduce_twice(group, value, delay):
        def over_all_ranks(_):
            time.sleep(delay)
            dist.all_reduce(tensor)
            return tensor

        tensor = torch.full((4,), value)
        return dist.all_reduce(tensor, group=group, async_op=True).get_future().then(over_all_ranks)

    with default_group() as (rank, _):
        first, second = dist.new_group([0, 1]), dist.new_group([0, 1])
        time.sleep(0.1 * rank)
        futures = reduce_twice(first, 1.0, 0.4 * (1 - rank)), reduce_twice(second, 100.0, 0.4 * rank)
        assert [future.wait()[0].item() for future in futures] == [4, 400]


@on_ranks(SHM2, GLOO2)
def test_all_to_all_single_allocates_no_copy_of_its_tensors():
    with default_group() as (rank, _):
        source, target = torch.full((2**18,), float(rank)), torch.empty(2**18)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            dist.all_to_all_single(target, source)
        assert target.view(2, -1).mean(1).tolist() == [0, 1]
        assert max(event.cpu_memory_usage for event in profile.events()) < source.nbytes // 4


@on_ranks(SHM3, HOSTS3)
@pytest.mark.parametrize("length", [1, 3])
def test_the_bits_of_a_small_sum_do_not_depend_on_what_is_pending(length):
    with default_group() as (rank, size):
        for large in range(size):
            own = torch.full((length,), 1.0 if rank == large else 2**-24)
            dist.all_reduce(idle := own.clone())
            dist.all_reduce(later := own.clone(), async_op=True).wait()
            if rank == 0:
                time.sleep(0.02)  # The others' first call is still pending at their second.
            work = dist.all_reduce(torch.ones(2000), async_op=True)
            dist.all_reduce(busy := own.clone())
            work.wait()
            same(later, idle)
            same(busy, idle)
