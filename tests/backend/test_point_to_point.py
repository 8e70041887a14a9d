"""Send and receive, through `hvd` and through torch.distributed, and the collectives that have a root."""

import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from groups import default_group, needs_the_back_end

import horovod.torch as hvd
from horovod._core.runtime.point_to_point import Pair
from horovod.common.exceptions import ArgumentError, HorovodInternalError, MismatchError
from ranks import GLOO3, HOSTS3, SHM2, SHM3, on_ranks
from waiting import wait_until


@on_ranks()
def test_messages_of_every_size_and_layout_go_round_a_ring():
    rank, size = hvd.rank(), hvd.size()
    for shape in ((), (0,), (5, 3), (1025,), (700, 900)):

        def message(sender, shape=shape):
            return (torch.arange(torch.Size(shape).numel()) + sender).view(shape)

        sent = hvd.send_async(message(rank).t(), (rank + 1) % size)
        target = torch.zeros(shape, dtype=torch.int64).t()
        assert hvd.recv(target, (rank - 1) % size) == (rank - 1) % size
        assert hvd.synchronize(sent) is None and torch.equal(target, message((rank - 1) % size).t())


@on_ranks(SHM3, HOSTS3)
@pytest.mark.parametrize("seed", range(3))
def test_random_messages_arrive_in_order_within_each_tag(seed):
    rank, size, common = hvd.rank(), hvd.size(), random.Random(seed)
    messages = [(*common.sample(range(size), 2), common.randrange(3), common.choice([1, 3000])) for _ in range(90)]
    numbered = [(number, *each) for number, each in enumerate(messages) if rank in each[:2]]
    priority = {series: random.Random(f"{rank}{series}").random() for series in {each[:3] for each in messages}}
    handles, expected = [], []
    for number, source, destination, tag, length in sorted(numbered, key=lambda each: priority[each[1:4]]):
        if source == rank:
            handles.append(hvd.send_async(torch.full((length,), number), destination, tag))
        else:
            expected.append((number, target := torch.full((length,), -1)))
            handles.append(hvd.recv_async(target, source, tag))
    for handle in reversed(handles):
        hvd.synchronize(handle)
    assert all(target.unique().tolist() == [number] for number, target in expected)


@needs_the_back_end
@on_ranks(SHM3, GLOO3, HOSTS3)
def test_any_source_takes_each_message_once_and_only_with_its_tag():
    with default_group() as (rank, _):
        if rank:
            other = dist.isend(torch.tensor([-rank]), 0, tag=9)
            for number in range(10):
                dist.send(torch.tensor([100 * rank + number]), 0, tag=1)
            other.wait()
            hvd.send(torch.tensor([rank]), 0)
            return
        received = {1: [], 2: []}
        for _ in range(20):
            received[dist.recv(target := torch.zeros(1, dtype=torch.int64), tag=1)].append(target.item())
        assert received == {sender: [100 * sender + number for number in range(10)] for sender in (1, 2)}
        works = [(dist.irecv(target := torch.zeros(1, dtype=torch.int64), tag=9), target) for _ in range(2)]
        assert {(work.wait(), target.item()) for work, target in works} == {(True, -1), (True, -2)}
        assert {(hvd.recv(target), target.item()) for _ in range(2)} == {(1, 1), (2, 2)}


@on_ranks(SHM2)
def test_any_source_takes_a_message_that_arrives_while_the_receive_starts():
    if hvd.rank():
        hvd.barrier()
        hvd.send(torch.ones(1), 0)
        hvd.recv(torch.ones(1), 0, tag=1)
        return
    unanswered, is_requested, checks = hvd.send_async(torch.ones(1), 1, tag=1), Pair.is_requested, []

    def check_slowly(pair, name):
        checks.append(found := is_requested(pair, name))
        if len(checks) == 1:
            hvd.barrier()
            wait_until(lambda: is_requested(pair, name))
        return found

    with mock.patch.object(Pair, "is_requested", check_slowly):
        receiving = hvd.recv_async(target := torch.zeros(1))
    wait_until(lambda: target.item() == 1)  # A wait for a handle would look for the message again.
    assert hvd.synchronize(receiving) == 1 and hvd.synchronize(unanswered) is None


@needs_the_back_end
@on_ranks(SHM3, GLOO3)
def test_batches_objects_and_subgroups():
    with default_group() as (rank, size):
        target = torch.zeros(2)
        sending = dist.P2POp(dist.isend, torch.full((2,), float(rank)), (rank + 1) % size)
        for work in dist.batch_isend_irecv([sending, dist.P2POp(dist.irecv, target, (rank - 1) % size)]):
            work.wait()
        assert target.tolist() == [(rank - 1) % size] * 2
        group, process_set = dist.new_group([1, 2]), hvd.add_process_set([1, 2])
        if rank == 1:
            dist.send_object_list(["text", {1: 2}], 2, group)
            hvd.send(torch.ones(2), 2, process_set=process_set)
        elif rank == 2:
            assert dist.recv_object_list(values := [None, None], 1, group) == 1 and values == ["text", {1: 2}]
            assert hvd.recv(target.zero_(), process_set=process_set) == 1 and target.tolist() == [1, 1]
        hvd.remove_process_set(process_set)


@on_ranks(SHM2)
def test_bad_messages_raise_and_the_pair_stays_usable():
    rank = hvd.rank()
    for peer, tag, words in ((rank, 0, "another rank"), (2, 0, "dst 2 is out of range"), (1 - rank, "a", "A tag")):
        with pytest.raises(ArgumentError, match=words):
            hvd.send(torch.ones(1), peer, tag)
    with pytest.raises(MismatchError, match=r"shape is \[2\] on rank 0 but \[3\] on rank 1"):
        (hvd.recv if rank else hvd.send)(torch.ones(2 + rank), 1 - rank)
    (hvd.recv if rank else hvd.send)(tensor := torch.tensor([5 + rank]), 1 - rank)
    assert tensor.item() == 5


@needs_the_back_end
@on_ranks(SHM2)
@pytest.mark.parametrize("source", [1, None])
def test_a_receive_fails_once_its_peer_has_destroyed_the_group(source):
    with default_group() as (rank, _):
        group = dist.new_group()
        dist.barrier()
        if rank:
            dist.destroy_process_group(group)
        else:
            with pytest.raises(HorovodInternalError, match="rank 1 has exited or shut down"):
                dist.recv(torch.ones(1), source, group)
        dist.barrier()


@on_ranks()
def test_gather_scatter_and_reduce():
    rank, size = hvd.rank(), hvd.size()
    for width in (2, 150_000):
        parts = [torch.full((r + 1, width), float(r)) for r in range(size)]
        gathered = hvd.gather(parts[rank], root_rank=1)
        assert torch.equal(gathered, torch.cat(parts)) if rank == 1 else gathered is None
        rows = torch.arange((size + 1) * width).view(-1, width)
        assert torch.equal(hvd.scatter(rows if rank == 1 else None, 1), rows.tensor_split(size)[rank])
        mean = hvd.reduce(own := torch.full((width,), float(rank)), 1)
        assert mean.unique().tolist() == [(size - 1) / 2] if rank == 1 else mean is None
        assert own.unique().tolist() == [rank]
    with pytest.raises(MismatchError, match="the root rank is 0 on rank 0"):
        hvd.gather(torch.ones(1), rank)
    with pytest.raises(MismatchError, match="shape after the first dimension"):
        hvd.gather(torch.ones(1, rank + 1), 0)


@on_ranks(SHM2, GLOO3)
def test_a_named_receive_does_not_overtake_an_earlier_one_from_any_rank():
    if hvd.rank() == 0:
        targets = [torch.zeros(1) for _ in range(4)]
        handles = [hvd.recv_async(each, source, 5) for each, source in zip(targets, [None, 1, None, 1], strict=True)]
    hvd.barrier()
    if hvd.rank() == 0:
        assert [hvd.synchronize(handle) for handle in reversed(handles)] == [1] * 4
        assert torch.cat(targets).tolist() == [0, 1, 2, 3]
    elif hvd.rank() == 1:
        for number in range(4):
            hvd.send(torch.full((1,), float(number)), 0, 5)


@on_ranks(SHM2)
def test_posting_a_receive_from_any_rank_does_not_search_the_others():
    count, handles = 300, []
    if hvd.rank() == 0:
        with mock.patch.object(Pair, "is_requested", autospec=True, side_effect=Pair.is_requested) as search:
            handles = [hvd.recv_async(torch.zeros(1), tag=tag) for tag in range(count)]
        assert search.call_count <= 2 * count
    hvd.barrier()
    if hvd.rank() == 1:
        handles = [hvd.send_async(torch.ones(1), 0, tag) for tag in reversed(range(count))]
    for handle in handles:
        hvd.synchronize(handle)
