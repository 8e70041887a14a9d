"""The transport contract: work handles, and meeting through any store."""

import json
import time

import pytest
import torch
import torch.distributed as dist

import horovod.torch as hvd
from horovod._core import engine_of
from horovod._core.transport import COMPLETED, CPU, Communicator, Rendezvous, Store
from ranks import SHM2, on_ranks


class TorchFileStore(Store):
    address, job, secret = "127.0.0.1", "contract", "a secret"

    def __init__(self, path):
        self.worker, self._store = hvd.rank(), dist.FileStore(str(path), hvd.size())

    def set(self, key, value):
        self._store.set(key, json.dumps(value))

    def get(self, key, keep_waiting):
        while not self._store.check([key]):
            keep_waiting()
            time.sleep(0.005)
        return json.loads(self._store.get(key))

    def operate(self, key, operation, arguments, keep_waiting):
        assert operation == "set", "the CPU's transports need no other"
        self.set(key, *arguments)


@on_ranks()
def test_started_collectives_can_be_waited_for_in_any_order():
    hvd.barrier()
    transport, rank, size = engine_of(hvd.global_process_set).communicator.transport(CPU), hvd.rank(), hvd.size()
    mine, ones = torch.full((size,), float(rank)), [1] * size
    mean, copy, gathered, swapped, share = *(mine.clone() for _ in range(4)), torch.empty(1)
    works = [
        transport.start_allreduce(mine, mean, hvd.Sum, size),
        transport.start_broadcast(copy, 1),
        transport.start_allgather(mine[:1], gathered, ones),
        transport.start_alltoall(mine, swapped, [ones] * size),
    ]
    transport.reducescatter(mine, share, ones, hvd.Max)
    for work in [*reversed(works), *works]:  # The second wait must not divide again.
        work.wait()
    assert mean.tolist() == [(size - 1) / 2] * size and copy.tolist() == ones and share.item() == size - 1
    assert gathered.tolist() == swapped.tolist() == list(range(size))


@on_ranks(SHM2)
@pytest.mark.parametrize("choice", ["auto", "gloo"])
def test_ranks_can_meet_through_a_store_of_pytorchs(tmp_path, choice):
    rendezvous = Rendezvous(TorchFileStore(tmp_path / "store"), "test", [0, 1], [0, 1], lambda: None)
    communicator, total = Communicator(rendezvous, choice, False, lambda transport: transport), torch.ones(3)
    work = communicator.transport(CPU).start_allreduce(total, total, hvd.Sum)
    work.wait()
    assert total.tolist() == [2, 2, 2] and communicator.allgather_object(hvd.rank()) == [0, 1]
    assert (work is COMPLETED) == (choice == "auto")
    hvd.barrier()
    communicator.disconnect()
