import contextlib
import os
import socket
import time
from unittest import mock

import psutil
import pytest
import torch

import horovod.torch as hvd
from horovod._control.rpc.addresses import is_loopback
from horovod._core.runtime.process_sets import engine_of
from horovod._core.transport.cuda.staged import Staged
from horovod._core.transport.gloo import Gloo
from horovod._core.transport.hierarchical import Hierarchical
from ranks import GLOO2, HOSTS3, SHM2, on_ranks


def communicator():
    return engine_of(hvd.global_process_set).communicator


def listening():
    return [each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]


@on_ranks(HOSTS3)
def test_hosts_are_told_apart_by_their_memory_and_a_long_sum_is_pipelined():
    assert isinstance(communicator().transport(torch.device("cpu")), Hierarchical)
    ramp = torch.arange(3_000_001, dtype=torch.float64)
    assert torch.equal(hvd.allreduce(ramp + 3 * hvd.rank()), ramp + 3)
    assert torch.equal(hvd.broadcast(ramp + hvd.rank(), 2), ramp + 2)


@on_ranks(SHM2)
def test_a_pair_sums_and_swaps_lengths_around_the_size_of_its_slots():
    me, slot = hvd.rank(), 2**17  # in floats
    for length in [slots * slot + more for slots in (1, 2, 3, 4) for more in (-17, -1, 0, 1, 17)]:
        ramp = torch.arange(length, dtype=torch.float32)
        assert torch.equal(hvd.allreduce(ramp + 2 * me), ramp + 1)
        assert torch.equal(hvd.allreduce_(ramp + 2 * me), ramp + 1)
        parts = [[ramp[:3], ramp], [-torch.arange(2 * slot + 5.0), ramp[:7]]]  # by sender, and then by receiver
        received, _ = hvd.alltoall(torch.cat(parts[me]), [len(each) for each in parts[me]])
        assert torch.equal(received, torch.cat([row[me] for row in parts]))


@on_ranks(SHM2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("op", ["Sum", "Average", "Max"])
def test_a_pair_reduces_megabytes_to_the_bits_of_one_process(op, dtype):
    generator = torch.Generator().manual_seed(0)
    for nbytes, more in [(2**21, 1), (2**22, -1), (2**22, 0), (2**22, 1), (5 * 2**20, 33)]:
        parts = torch.randn(2, nbytes // dtype.itemsize + more, generator=generator).to(dtype)
        expected = parts.amax(0) if op == "Max" else parts.double().sum(0).div(1 if op == "Sum" else 2).to(dtype)
        own = parts[hvd.rank()].clone()
        assert torch.equal(hvd.allreduce(own, op=getattr(hvd, op)), expected)
        assert torch.equal(own, parts[hvd.rank()])
        assert torch.equal(hvd.allreduce_(own, op=getattr(hvd, op)), expected)


@on_ranks(GLOO2)
def test_two_ranks_that_both_fill_their_sockets_go_on():
    rounds = communicator().control
    (link,) = rounds._links.by_peer.values()
    for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
        link.socket.setsockopt(socket.SOL_SOCKET, option, 2**16)
    messages = [bytes([rank]) * 2**22 for rank in range(2)]
    assert rounds.exchange(messages[hvd.rank()]) == messages
    hvd.shutdown()
    hvd.init()  # so that later tests have the usual buffers


@on_ranks(GLOO2, HOSTS3)
def test_a_small_group_copies_without_gloo_even_when_its_sockets_fill():
    me, ranks = hvd.rank(), range(hvd.size())

    def part(sender, receiver):
        length = 0 if sender == receiver == 0 else 2**20 + 7 * sender + receiver
        return torch.arange(length) + 10**7 * (10 * sender + receiver)

    outgoing = [part(me, to) for to in ranks]
    with mock.patch.object(Gloo, "_start", side_effect=AssertionError):
        received, _ = hvd.alltoall(torch.cat(outgoing), list(map(len, outgoing)))
        assert torch.equal(received, torch.cat([part(sender, me) for sender in ranks]))
        assert torch.equal(hvd.allgather(part(me, 0)), torch.cat([part(sender, 0) for sender in ranks]))
        for root in ranks:
            assert torch.equal(hvd.broadcast(part(1, 1) + me, root), part(1, 1) + root)


@on_ranks(GLOO2)
@pytest.mark.parametrize("root", [0, 1], ids=["sending", "receiving"])
def test_a_direct_transfer_names_the_rank_that_left(root):
    hvd.barrier()
    if hvd.rank() == 0:
        with pytest.raises(hvd.HorovodInternalError, match="rank 1"):
            communicator().transport(torch.device("cpu")).broadcast(torch.zeros(2**23), root)
    hvd.shutdown()
    hvd.init()


@on_ranks(GLOO2)
def test_init_returns_only_once_every_rank_has_connected(tmp_path):
    rank, connect = hvd.rank(), Gloo._connect

    def connect_slowly(gloo):
        group = connect(gloo)
        time.sleep(0.3 * rank)
        (tmp_path / f"connected{rank}").touch()
        return group

    hvd.shutdown()
    with mock.patch.object(Gloo, "_connect", connect_slowly):
        hvd.init()
    assert (tmp_path / f"connected{1 - rank}").exists()


@on_ranks(SHM2)
def test_staging_gives_the_same_results():
    """With the CPU at both ends, so that it runs without a GPU."""
    cpu, me = torch.device("cpu"), hvd.rank()
    hvd.barrier()
    staged = Staged(communicator().transport(cpu), cpu)
    mine, results = torch.tensor([1.0, 2.0]) + 10 * me, [torch.empty(length) for length in (2, 3, 2, 1)]
    staged.allreduce(mine, results[0], hvd.Sum, 2)
    staged.allgather(mine[: 1 + me], results[1], [1, 2])
    staged.alltoall(mine, results[2], [[1, 1], [1, 1]])
    staged.reducescatter(mine, results[3], [1, 1], hvd.Max)
    staged.broadcast(mine, 1)
    assert [each.tolist() for each in (*results, mine)] == [[6, 7], [1, 11, 12], [1 + me, 11 + me], [11 + me], [11, 12]]


@on_ranks(GLOO2, HOSTS3)
def test_strangers_at_every_port_neither_end_nor_stall_the_job():
    addresses = [address for each in hvd.allgather_object(listening()) for address in each]
    host, port = os.environ["ROUNDEL_COORDINATOR"].split(":")
    assert addresses and all(is_loopback(address.ip) for address in addresses)
    with contextlib.ExitStack() as stack:
        for address in [*addresses, (host, int(port))]:
            for words in (b"", b"x", b"GET / HTTP/1.0\r\n\r\n", bytes(64), b"\xff" * 4096):
                stack.enter_context(socket.create_connection(address)).sendall(words)
            socket.create_connection(address).close()
        for _ in range(20):
            assert hvd.allreduce(torch.ones(9999), op=hvd.Sum)[0] == hvd.size()
    assert hvd.allreduce(torch.ones(9999), op=hvd.Sum)[0] == hvd.size()
