"""Small tensors go with their requests, whichever collective they are for."""

from unittest import mock

import pytest
import torch

import horovod.torch as hvd
from horovod._core import Communicator, engine_of
from ranks import GLOO2, HOSTS3, SHM3, on_ranks


@on_ranks(SHM3, GLOO2)
def test_a_small_collective_uses_no_transport():
    size = hvd.size()
    ones = torch.ones(size)
    with mock.patch.object(Communicator, "transport", side_effect=AssertionError):
        assert hvd.allreduce(ones, op=hvd.Sum).tolist() == [size] * size
        assert hvd.allreduce(ones[0]).item() == 1
        assert hvd.broadcast(ones * hvd.rank(), 1).tolist() == [1] * size
        assert len(hvd.allgather(ones)) == size**2
        assert hvd.alltoall(ones * hvd.rank()).tolist() == list(range(size))
        assert hvd.reducescatter(ones, op=hvd.Sum).tolist() == [size]


@on_ranks(HOSTS3)
def test_two_small_hosts_send_larger_broadcasts_and_alltoalls_inline():
    ranks = torch.arange(3.0).repeat_interleave(2500)
    with mock.patch.object(Communicator, "transport", side_effect=AssertionError):
        assert torch.equal(hvd.broadcast(ranks + hvd.rank(), 2), ranks + 2)
        assert torch.equal(hvd.alltoall(ranks * 10 + hvd.rank()), ranks + 10 * hvd.rank())


@on_ranks(SHM3)
@pytest.mark.parametrize("length", [1, 13, 5003])
def test_a_repeated_allreduce_has_the_bits_of_the_first(length):
    communicator = engine_of(hvd.global_process_set).communicator
    communicator.cached_allreduces.clear()
    tensor = torch.randn(length, generator=torch.Generator().manual_seed(hvd.rank()))
    first = hvd.allreduce(tensor)
    assert communicator.cached_allreduces
    assert torch.equal(hvd.allreduce(tensor), first) and torch.equal(hvd.allreduce_(tensor), first)
