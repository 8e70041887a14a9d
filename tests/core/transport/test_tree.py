"""The tree of hosts: its shape, the merging of messages, and a real job whose tree has three levels."""

import concurrent.futures
import math
import queue
import random
from unittest import mock

import pytest
import torch

import horovod.torch as hvd
from horovod._core import engine_of
from horovod._core.transport.tree import (
    FAN_OUT,
    Neighbours,
    RankPositions,
    Repeated,
    decode,
    encode,
    merge,
    neighbours_of,
)
from ranks import Job, on_ranks
from waiting import wait_until

# Seven hosts make three levels. Two of them have a follower, and their ranks are not consecutive.
SEVEN_HOSTS = Job(9, "auto", "never", "abcdefgac")


class QueueHost(Neighbours):
    def __init__(self, number, inboxes):
        parent, children = neighbours_of(number, len(inboxes))
        self.peers, self.number, self.inboxes = children + [parent] * (parent is not None), number, inboxes
        self.sent = []

    def send(self, peer, frame):
        self.sent.append((peer, frame))
        self.inboxes[peer].put((self.number, frame))

    def receive(self, peers):
        return self.inboxes[self.number].get(timeout=30)


def run_cycle(hosts, messages, order):
    """Return what each host learns, and the hosts. They arrive in the given order."""
    layout, inboxes = RankPositions(hosts), [queue.SimpleQueue() for _ in hosts]
    nodes = [QueueHost(number, inboxes) for number in range(len(hosts))]

    def run(number):
        here = [messages[rank] for rank in hosts[number]]
        return list(layout.messages_of(nodes[number].spread(layout.table_of(number, here)), here[0]))

    with concurrent.futures.ThreadPoolExecutor(len(hosts)) as threads:
        return list(threads.map(run, order)), nodes


@pytest.mark.parametrize("hosts", [2, 3, 5, 6, 22, 1024])
def test_the_hosts_form_one_shallow_tree(hosts):
    depths = {0: 0}
    for host in range(hosts):
        children = neighbours_of(host, hosts)[1]
        assert len(children) <= FAN_OUT and not depths.keys() & children
        assert all(neighbours_of(child, hosts)[0] == host for child in children)
        depths |= dict.fromkeys(children, depths[host] + 1)
    assert len(depths) == hosts and max(depths.values()) <= math.ceil(math.log(hosts, FAN_OUT))


@pytest.mark.parametrize("seed", range(30))
def test_merging_in_any_grouping_gives_the_same_shortest_table(seed):
    rng = random.Random(seed)
    messages = rng.choices([b"a", b"b", b"c" * 2000], [8, 1, 1], k=rng.randint(1, 60))
    tables = [[(at, at + 1, message)] for at, message in enumerate(messages)]
    while len(tables) > 1:
        rng.shuffle(tables)
        count = rng.randint(2, 5)
        tables[:count] = [decode(encode(merge(tables[:count])))]
    assert [message for start, stop, message in tables[0] for _ in range(start, stop)] == messages
    assert len(tables[0]) == 1 + sum(map(bytes.__ne__, messages, messages[1:]))


@pytest.mark.parametrize("seed", range(30))
def test_every_host_learns_every_message_over_one_frame_for_each_link(seed):
    rng = random.Random(seed)
    count = rng.randint(2, 40)
    homes = [*range(count), *rng.choices(range(count), k=rng.randint(0, 60))]
    if seed % 2:
        homes.sort()
    hosts = [[rank for rank, home in enumerate(homes) if home == host] for host in range(count)]
    messages = rng.choices([b"usual", b"odd", b"other"], [rng.choice([1, 50]), 1, 1], k=len(homes))
    learned, nodes = run_cycle(hosts, messages, rng.sample(range(count), count))
    assert learned == [messages] * count
    assert all(sorted(peer for peer, _ in node.sent) == sorted(node.peers) for node in nodes)


def test_equal_messages_take_no_more_room_in_a_large_job():
    hosts = [range(first, first + 8) for first in range(0, 1024, 8)]
    _, nodes = run_cycle(hosts, [bytes(100) for _ in range(1024)], range(len(hosts)))
    assert max(len(frame) for node in nodes for _, frame in node.sent) < 150


@on_ranks(SEVEN_HOSTS)
def test_any_rank_can_wake_a_tree_that_listens():
    rank, size, engine = hvd.rank(), hvd.size(), engine_of(hvd.global_process_set)
    assert engine.communicator.allgather_object(rank) == list(range(size))
    for late in range(size):
        # One rank holds back a request, so the others listen. They only poll, and so start no cycle themselves.
        handles = [] if rank == late else [hvd.allreduce_async(torch.ones(3), name="late", op=hvd.Sum)]
        hvd.barrier()
        if rank == late:
            handles.append(hvd.allreduce_async(torch.ones(3), name="late", op=hvd.Sum))
        wait_until(lambda handle=handles[0]: hvd.poll(handle))
        assert hvd.synchronize(handles[0]).tolist() == [size] * 3


@on_ranks(SEVEN_HOSTS)
def test_a_usual_cycle_handles_one_message_and_one_detail():
    engine, weight = engine_of(hvd.global_process_set), torch.nn.Parameter(torch.zeros(3))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), [("weight", weight)])
    exchange, execute, kinds, shared = engine._control.exchange, engine._execute, [], []

    def closure():
        optimizer.zero_grad()
        (weight * hvd.rank()).sum().backward()
        return 9.0 * hvd.rank()

    def step():
        closure()
        optimizer.step()

    def watch_exchange(*arguments):
        kinds.append(type(messages := exchange(*arguments)))
        return messages

    def watch_execute(operation, details):
        shared.append(details is engine._no_details)
        execute(operation, details)

    for _ in range(4):  # The checks exchange nothing in steps 5 to 7.
        step()
    with (
        mock.patch.object(engine._control, "exchange", watch_exchange),
        mock.patch.object(engine, "_execute", watch_execute),
    ):
        step()
        total = hvd.allreduce(torch.full([999], hvd.rank()), op=hvd.Sum)
        copy = hvd.broadcast(torch.full([999], hvd.rank()), 8)
        with mock.patch.object(engine._control, "payload_bytes", 0):  # as in a large job
            assert optimizer.step(closure) == 36
    assert kinds == [Repeated] * 7 and shared == [True] * 7
    assert weight.tolist() == [-24] * 3 and total.tolist() == [36] * 999 and copy.tolist() == [8] * 999


@on_ranks(SEVEN_HOSTS)
@pytest.mark.parametrize("rows", [[600] * 9, [0, 1, 2, 3, 9000, 5, 0, 700, 8], [0] * 8 + [4000]])
def test_allgather_in_a_large_job(rows):
    parts = [torch.arange(count * 2).view(count, 2) + 10**5 * rank for rank, count in enumerate(rows)]
    assert torch.equal(hvd.allgather(parts[hvd.rank()]), torch.cat(parts))


@on_ranks(SEVEN_HOSTS)
@pytest.mark.parametrize("kind", ["even", "even on each rank", "uneven", "empty"])
def test_alltoall_in_a_large_job(kind):
    me, ranks = hvd.rank(), range(hvd.size())

    def rows(sender, receiver):
        return {"even": 2, "even on each rank": sender % 3, "uneven": sender * receiver % 4, "empty": 0}[kind]

    def part(sender, receiver):
        return torch.full((rows(sender, receiver), 2), 100 * sender + receiver)

    result, received = hvd.alltoall(torch.cat([part(me, to) for to in ranks]), [rows(me, to) for to in ranks])
    assert torch.equal(result, torch.cat([part(sender, me) for sender in ranks]))
    assert received.tolist() == [rows(sender, me) for sender in ranks]


@on_ranks(SEVEN_HOSTS)
@pytest.mark.parametrize("leaver", [0, 2, 8], ids=["the root", "a leaf", "a follower"])
def test_every_rank_notices_one_that_leaves_the_tree(leaver):
    hvd.barrier()
    if hvd.rank() != leaver:
        with pytest.raises(hvd.HorovodInternalError):
            hvd.barrier()
    hvd.shutdown()
    hvd.init()
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum).item() == hvd.size()
