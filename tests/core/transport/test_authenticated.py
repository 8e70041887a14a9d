"""A pickle that is changed between hosts is never loaded, and other tensors pay nothing for that."""

import contextlib
import hashlib
import socket
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import horovod.torch as hvd
from horovod.torch._backend.process_group import IS_SUPPORTED
from ranks import GLOO2, GLOO3, HOSTS3, on_ranks
from waiting import wait_until

needs_the_back_end = pytest.mark.skipif(not IS_SUPPORTED, reason="the back end needs a later PyTorch")


def value_of(rank):
    """It is too long to travel inside a request."""
    return f"genuine {rank}", bytes(2**17 + rank)


@contextlib.contextmanager
def faulty_link():
    send = socket.socket.send
    with mock.patch.object(socket.socket, "send", lambda self, data: send(self, bytes(data).replace(b"genu", b"fake"))):
        yield


# In each call rank 1 sends to rank 0, which returns what it has received from there.
def hvd_broadcast():
    return hvd.broadcast_object(value_of(hvd.rank()), 1)


def hvd_allgather():
    return hvd.allgather_object(value_of(hvd.rank()))[1]


def broadcast():
    dist.broadcast_object_list(values := [value_of(hvd.rank())], 1)
    return values[0]


def all_gather():
    dist.all_gather_object(values := [None] * hvd.size(), value_of(hvd.rank()))
    return values[1]


def gather():
    values = [None] * hvd.size()
    dist.gather_object(value_of(hvd.rank()), None if hvd.rank() else values, 0)
    return values[1]


def scatter():
    dist.scatter_object_list(values := [None], [value_of(hvd.rank())] * hvd.size(), 1)
    return values[0]


def send():
    values = [value_of(hvd.rank())]
    if hvd.rank() == 1:
        dist.send_object_list(values, 0)
    elif hvd.rank() == 0:
        dist.recv_object_list(values, 1)
    return values[0]


TORCH_CALLS = [broadcast, all_gather, gather, scatter, send]


@needs_the_back_end
@on_ranks(GLOO3, HOSTS3)
def test_objects_arrive_between_hosts():
    hvd.init_process_group()
    for call in (hvd_broadcast, hvd_allgather, *TORCH_CALLS):
        received = call()
        assert hvd.rank() or received == value_of(1)
    dist.destroy_process_group()


def expect_refusal(call, folder):
    refused = folder / call.__name__
    if hvd.rank() == 0:
        with pytest.raises(hvd.HorovodInternalError, match="are not those that it sent"):
            call()
        refused.touch()
    else:
        with faulty_link(), contextlib.suppress(hvd.HorovodInternalError):  # The call may have a further step.
            call()
        wait_until(refused.exists)


@on_ranks(GLOO2)
def test_a_changed_object_is_refused(tmp_path):
    for call in (hvd_broadcast, hvd_allgather):
        expect_refusal(call, tmp_path)
        hvd.shutdown()
        hvd.init()


@needs_the_back_end
@on_ranks(GLOO2)
def test_a_changed_object_is_refused_on_the_back_end(tmp_path):
    for call in TORCH_CALLS:
        hvd.init_process_group()
        expect_refusal(call, tmp_path)
        hvd.barrier()
        dist.destroy_process_group()
    hvd.shutdown()


@needs_the_back_end
@on_ranks(GLOO2)
def test_plain_bytes_are_not_hashed():
    hvd.init_process_group()
    data = torch.full((2**17,), hvd.rank(), dtype=torch.uint8)
    with mock.patch.object(hashlib, "sha256", wraps=hashlib.sha256) as sha256:
        assert hvd.allgather(data).sum() == 2**17
        dist.broadcast(data, 1)
        assert data.all() and not sha256.called
        hvd_broadcast()
        assert sha256.called
    dist.destroy_process_group()
