import functools
import itertools

import pytest
import torch
from torch.testing import assert_close

import horovod.torch as hvd
from horovod.common.exceptions import MismatchError
from ranks import GLOO2, GLOO3, SHM2, SHM3, on_ranks

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
HALVES = [torch.float16, torch.bfloat16]
REAL = [*INTEGERS, *HALVES, torch.float32, torch.float64]
# Riding with the request, one chunk, and several with a ragged end.
LENGTHS = [1, 5, 3001, 300_007]
assert_equal = functools.partial(assert_close, rtol=0, atol=0)


def parts(*shape, dtype=torch.float32, high=5):
    """Every rank's tensor, so that each can work out the answer by itself."""
    make = [torch.randint(1, high, shape, generator=torch.Generator().manual_seed(rank)) for rank in range(hvd.size())]
    return torch.stack(make).to(dtype)


@on_ranks()
def test_every_op_dtype_and_size():
    folds = {
        hvd.Sum: lambda stack: stack.sum(0),
        hvd.Average: lambda stack: stack.sum(0) / len(stack),
        hvd.Min: lambda stack: stack.amin(0),
        hvd.Max: lambda stack: stack.amax(0),
        hvd.Product: lambda stack: stack.prod(0),
    }
    for (op, fold), dtype, length in itertools.product(folds.items(), REAL, LENGTHS):
        stack = parts(length, dtype=dtype)
        mine, expected = stack[hvd.rank()].clone(), fold(stack.double()).to(dtype)
        check = functools.partial(assert_close, rtol=0.02, atol=0) if dtype in HALVES else assert_close
        check(hvd.allreduce(mine, op=op), expected)
        check(hvd.reducescatter(mine, op=op), expected.tensor_split(hvd.size())[hvd.rank()])
        assert_equal(mine, stack[hvd.rank()])


@on_ranks()
def test_complex_and_boolean_tensors():
    stack = torch.complex(parts(2000), -2 * parts(2000))
    assert_close(hvd.allreduce(stack[hvd.rank()].conj()), stack.mean(0).conj())
    assert_close(hvd.reducescatter(stack[hvd.rank()]), stack.mean(0).tensor_split(hvd.size())[hvd.rank()])
    assert_equal(hvd.allgather(stack[hvd.rank()].conj()), stack.flatten().conj())
    for length in (3, 9000):
        flags = parts(length) > 2
        assert_equal(hvd.allreduce(flags[hvd.rank()], op=hvd.Max), flags.any(0))
        assert_equal(hvd.broadcast(flags[hvd.rank()], 1), flags[1])


@on_ranks()
@pytest.mark.parametrize("length", [2, 9000])
def test_a_mean_fits_where_its_sum_does_not(length):
    assert hvd.allreduce(torch.full((length,), 120, dtype=torch.int8)).unique().tolist() == [120]
    assert hvd.allreduce(torch.full((length,), 49152.0).half()).unique().tolist() == [49152]
    assert hvd.allreduce(torch.full((length,), -1 - hvd.rank() % 2)).unique().tolist() == [-1]


@on_ranks()
def test_all_ranks_get_the_same_bits_whatever_the_timing():
    for length in LENGTHS:
        mine = torch.randn(length, generator=torch.Generator().manual_seed(hvd.rank()))
        alone = hvd.allreduce(mine)
        for handle in [hvd.allreduce_async(mine) for _ in range(4)]:
            assert_equal(hvd.synchronize(handle), alone)
        assert_equal(hvd.broadcast(alone, 0), alone)


@on_ranks()
def test_every_form_of_allreduce():
    stacks = [parts(3), parts(2, 40_000), parts(0, 2), parts(4, 5, dtype=torch.int64), parts(), parts(7)]
    expected, options = [(stack * 2).sum(0) * 3 for stack in stacks], {"prescale_factor": 2, "postscale_factor": 3}
    forms = itertools.product(["", "grouped_"], ["", "_async"], ["", "_"])
    for grouped, timing, in_place in forms:
        function = functools.partial(getattr(hvd, f"{grouped}allreduce{timing}{in_place}"), average=False, **options)
        finish = hvd.synchronize if timing else lambda result: result
        mine = [stack[hvd.rank()].clone() for stack in stacks]
        results = finish(function(mine)) if grouped else [finish(function(each)) for each in mine]
        assert_equal(results, expected)
        assert all((result is given) == bool(in_place) for result, given in zip(results, mine, strict=True))


@on_ranks()
@pytest.mark.parametrize("side", [3, 300])
def test_ranks_may_differ_in_layout(side):
    stack = parts(side, side)

    def mine():
        return stack[hvd.rank()].T.contiguous().T if hvd.rank() % 2 else stack[hvd.rank()].clone()

    assert_equal(hvd.allreduce(mine(), op=hvd.Sum), stack.sum(0))
    assert_equal(hvd.grouped_allreduce_([mine(), mine()], op=hvd.Sum), [stack.sum(0)] * 2)
    assert_equal(hvd.broadcast_(mine(), 1), stack[1])
    assert_equal(hvd.allgather(mine()), stack.flatten(0, 1))
    grid = stack[hvd.rank()].clone()
    hvd.allreduce_(grid[:, 1], op=hvd.Sum)
    assert_equal((grid[:, 1], grid[:, 0]), (stack.sum(0)[:, 1], stack[hvd.rank(), :, 0]))
    assert_equal(
        hvd.allreduce(torch.ones(1).expand(side, side), op=hvd.Sum), torch.full((side, side), 1.0 * hvd.size())
    )


@on_ranks()
@pytest.mark.parametrize("width", [0, 1, 70_001])
def test_uneven_allgather_and_alltoall(width):
    me, ranks = hvd.rank(), range(hvd.size())
    blocks = [parts(2 * rank, width)[rank] for rank in ranks]
    assert_equal(hvd.allgather(blocks[me]), torch.cat(blocks))
    handle = hvd.grouped_allgather_async([blocks[me], torch.tensor(me)])
    assert_equal(hvd.synchronize(handle), [torch.cat(blocks), torch.tensor(ranks)])

    def parcel(sender, receiver):
        return torch.arange((sender + 2 * receiver) % 3 * width).view((sender + 2 * receiver) % 3, width) + 10 * sender

    outgoing, incoming = [parcel(me, rank) for rank in ranks], [parcel(rank, me) for rank in ranks]
    received, rows = hvd.alltoall(torch.cat(outgoing), torch.tensor([len(each) for each in outgoing]))
    assert_equal(received, torch.cat(incoming))
    assert rows.tolist() == [len(each) for each in incoming]
    assert hvd.alltoall(torch.tensor(ranks) + 10 * me).tolist() == [10 * rank + me for rank in ranks]


@on_ranks()
def test_only_some_ranks_are_small_enough_to_ride_along():
    me, ranks = hvd.rank(), range(hvd.size())
    blocks = [torch.arange(hvd.size() * (9000 if rank == 1 else 2)) + rank for rank in ranks]
    assert_equal(hvd.allgather(blocks[me]), torch.cat(blocks))
    assert_equal(hvd.alltoall(blocks[me]), torch.cat([block.chunk(hvd.size())[me] for block in blocks]))
    assert hvd.allgather_object(blocks[me].tolist()) == [block.tolist() for block in blocks]


@on_ranks()
def test_a_ranks_own_rows_do_not_count_against_riding_along():
    me, ranks = hvd.rank(), range(hvd.size())

    def parcel(sender, receiver):
        return torch.arange(20000 if sender == receiver else 1 + receiver) + 100 * sender

    outgoing = [parcel(me, rank) for rank in ranks]
    received, _ = hvd.alltoall(torch.cat(outgoing), [len(each) for each in outgoing])
    assert_equal(received, torch.cat([parcel(rank, me) for rank in ranks]))


@on_ranks()
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_scalars_at_the_edges_of_their_range(dtype):
    largest, size = torch.finfo(dtype).max, hvd.size()
    for own, total in [(largest, torch.inf), (-torch.inf, -torch.inf), (torch.nan, torch.nan), (0.25, size / 4)] * 2:
        result = hvd.allreduce(torch.tensor(own, dtype=dtype), op=hvd.Sum)
        assert_equal(result, torch.tensor(total, dtype=dtype), equal_nan=True)
    negated = torch.complex(*torch.tensor([[1.0], [3.0]], dtype=dtype)).conj().imag
    assert negated.is_neg() and hvd.allreduce_(negated, op=hvd.Sum).item() == -3 * size


@on_ranks(SHM2, GLOO2)
@pytest.mark.parametrize("length", [3, 100_000])
def test_gradients_that_are_zeros_without_memory(length):
    weight = torch.ones(length, requires_grad=True)
    (zeros,) = torch.autograd.grad(hvd.allreduce(weight).sgn().sum(), weight)
    assert_equal(zeros, torch.zeros(length))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1.0))
    (weight * 2 if hvd.rank() else weight.sgn()).sum().backward()
    optimizer.step()
    assert_equal(weight.detach(), torch.zeros(length))
    freed = torch.ones(length)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="holds no memory"):
        hvd.allgather(freed)


@on_ranks(SHM2)
def test_a_pair_at_the_edges_of_its_chunks():
    for length, dtype in itertools.product([2**17 + 1, 2**19, 2**19 + 1, 2**19 + 129], [torch.uint8, torch.float64]):
        stack = parts(length, dtype=dtype)
        assert_equal(hvd.allreduce_(stack[hvd.rank()].clone(), op=hvd.Sum), stack.sum(0, dtype=dtype))


@on_ranks()
def test_broadcast_from_every_root():
    for root, length in itertools.product(range(hvd.size()), [0, *LENGTHS]):
        stack = parts(length, dtype=torch.int16)
        assert_equal(hvd.synchronize(hvd.broadcast_async(stack[hvd.rank()], root)), stack[root])
        assert_equal(hvd.synchronize(hvd.broadcast_async_(stack[hvd.rank()].clone(), root)), stack[root])


@on_ranks(SHM2, GLOO3)
def test_a_request_longer_than_a_slot():
    tensors = [torch.full((1, 1, 1), 1.0 * hvd.rank()) for _ in range(8000)]
    assert {each.item() for each in hvd.grouped_allreduce(tensors, op=hvd.Max)} == {hvd.size() - 1}


@on_ranks(SHM3, GLOO2)
def test_objects():
    assert hvd.broadcast_object((lambda: 7) if hvd.rank() == 1 else None, 1)() == 7
    gathered = hvd.allgather_object({"text": "x" * 300_000 * hvd.rank()})
    assert [len(each["text"]) for each in gathered] == [300_000 * rank for rank in range(hvd.size())]


@on_ranks(SHM2, GLOO2)
def test_inference_mode_leaves_no_trace():
    with torch.inference_mode():
        inside = torch.ones(2, 777)
        handles = [hvd.allreduce_async(inside), hvd.grouped_allreduce_async_([inside.clone(), inside.clone()])]
        assert hvd.allreduce(inside[0, :11]).sum() == 11
    assert hvd.synchronize(handles[0]).sum() == 1554 == hvd.synchronize(handles[1])[1].sum()
    assert hvd.allreduce(torch.ones(11)).sum() == 11
    assert hvd.grouped_allreduce([torch.ones(2, 777)] * 2)[0].sum() == 1554


@on_ranks()
def test_adasum_follows_its_definition():
    def pair(a, b):
        dot = (a * b).sum()
        return (1 - dot / (2 * a.square().sum())) * a + (1 - dot / (2 * b.square().sum())) * b

    stacks = [parts(1, dtype=torch.float64, high=99), parts(100_001, dtype=torch.float64) - 2]
    results = hvd.grouped_allreduce([stack[hvd.rank()] for stack in stacks], op=hvd.Adasum)
    assert_close(results, [functools.reduce(pair, stack) for stack in stacks])
    assert hvd.allreduce(torch.eye(3)[hvd.rank()] * hvd.rank(), op=hvd.Adasum).sum() == sum(range(hvd.size()))


@on_ranks(SHM3, GLOO2)
def test_sparse_allreduce():
    stack = parts(9, 4) * (parts(9, 1) > 2) * torch.arange(hvd.size()).view(-1, 1, 1)
    for sparse_dim in (1, 2):
        finish = hvd.sparse_allreduce_async(stack[hvd.rank()].to_sparse(sparse_dim), "sparse", hvd.Average)
        assert_close(finish().to_dense(), stack.mean(0))


@on_ranks(SHM3, GLOO2)
def test_gradients():
    """Horovod scales some by a power of the size; the rest is the derivative of the sum of all ranks' losses."""
    me, size = hvd.rank(), hvd.size()
    cases = [
        (lambda x: hvd.allreduce(x, prescale_factor=3), lambda xs, _: 3 * xs.mean(0), 1),
        (lambda x: hvd.allreduce(x, op=hvd.Sum, compression=hvd.Compression.fp16), lambda xs, _: xs.sum(0), 1),
        (lambda x: hvd.allreduce(x, op=hvd.Max), lambda xs, _: xs.amax(0), 1),
        (lambda x: hvd.allreduce(x, op=hvd.Product), lambda xs, _: xs.prod(0), 1),
        (
            lambda x: hvd.allgather(x[: 1 + me]),
            lambda xs, _: torch.cat([x[: 1 + at] for at, x in enumerate(xs)]),
            1 / size,
        ),
        (lambda x: hvd.broadcast(x, 1), lambda xs, _: xs[1], 1 / size),
        (hvd.alltoall, lambda xs, rank: xs.chunk(size, 1)[rank].flatten(0, 1), 1),
        (hvd.reducescatter, lambda xs, rank: xs.mean(0).chunk(size)[rank], size),
        (lambda x: hvd.reducescatter(x, op=hvd.Sum), lambda xs, rank: xs.sum(0).chunk(size)[rank], size),
    ]
    for collective, reference, scale in cases:
        stack = parts(6, 2).requires_grad_()
        mine = stack[me].detach().requires_grad_()
        sum((reference(stack, rank).square() * (1 + rank)).sum() for rank in range(size)).backward()
        (collective(mine).square() * (1 + me)).sum().backward()
        assert_close(mine.grad, stack.grad[me] * scale)


@on_ranks()
def test_join_stands_in_for_allreduce_and_barrier_only():
    size = hvd.size()
    if hvd.rank() != 0:
        for length in (1, 50_000):
            assert_close(hvd.allreduce(torch.ones(length)), torch.full((length,), (size - 1) / size))
            assert hvd.allreduce(torch.full((length,), 5), op=hvd.Min).unique().tolist() == [5]
        hvd.barrier()
        with pytest.raises(MismatchError, match=r"rank 0 waits in join\(\)"):
            hvd.allgather(torch.ones(1))
    last = hvd.join()
    assert last != 0 and hvd.allgather_object(last) == [last] * size
    assert hvd.allreduce(torch.ones(1)).item() == 1


@on_ranks(SHM3, GLOO3)
def test_process_sets():
    outer, lone = hvd.add_process_set([2, 0]), hvd.add_process_set(hvd.ProcessSet([1]))
    mine, other = (outer, lone) if outer.included() else (lone, outer)
    assert (outer.size(), mine.rank()) == (2, hvd.rank() // 2)
    across = hvd.allreduce_async(torch.ones(9999), name="same", op=hvd.Sum)
    assert hvd.allgather(torch.tensor([hvd.rank()]), "same", mine).tolist() == mine.ranks
    assert hvd.broadcast_object(hvd.rank(), mine.ranks[-1], process_set=mine) == mine.ranks[-1]
    assert hvd.synchronize(across)[0] == 3
    with pytest.raises(ValueError, match=f"rank {hvd.rank()} is not in this process set"):
        hvd.barrier(other)
    with pytest.raises(ValueError, match="duplicate"):
        hvd.add_process_set([0, 2])
    with pytest.raises(ValueError, match="below 3"):
        hvd.add_process_set([0, 3])
    with pytest.raises(MismatchError, match=r"\[0\] on rank 0"):
        hvd.add_process_set([hvd.rank()])
    assert [hvd.remove_process_set(each) for each in (outer, lone, outer, hvd.global_process_set)] == [1, 1, 0, 0]
    assert outer.process_set_id is None and outer.size() is None


@on_ranks(SHM3)
def test_init_with_static_sets_and_with_some_ranks():
    first_rank, pair = hvd.rank(), hvd.ProcessSet([0, 1])
    hvd.shutdown()
    hvd.init(process_sets=[pair])
    assert pair.process_set_id == 1 and (not pair.included() or hvd.allgather_object(0, process_set=pair) == [0, 0])
    hvd.shutdown()
    hvd.init(comm=[1] if first_rank == 1 else [2, 0])
    assert hvd.allgather_object(first_rank) == ([1] if first_rank == 1 else [2, 0])
    hvd.shutdown()


@on_ranks()
def test_a_repeated_small_allreduce_is_like_the_first_whatever_its_peers_do():
    mean = (hvd.size() - 1) / 2 + torch.arange(4.0).view(2, 2)
    for turn in range(5):
        own = hvd.rank() + torch.arange(4.0).view(2, 2)
        own = own.T.contiguous().T if turn == 3 and hvd.rank() else own
        is_async = turn == 2 and hvd.rank()
        assert torch.equal(hvd.synchronize(hvd.allreduce_async(own)) if is_async else hvd.allreduce(own), mean)
        assert hvd.allreduce_(own, name="again") is own and torch.equal(own, mean)
    with pytest.raises(ValueError, match="dense"):
        hvd.allreduce(mean.to_sparse())
    if hvd.rank() == 0:
        torch.testing.assert_close(hvd.allreduce(mean), mean / hvd.size())
    hvd.join()
