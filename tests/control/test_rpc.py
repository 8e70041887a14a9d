import contextlib
import os
import queue
import socket
import struct
import threading

import pytest

from horovod._control.coordinator.server import Coordinator
from horovod._control.formatting import name_ranks
from horovod._control.placement import Credentials, place
from horovod._control.rpc import wire
from horovod._control.rpc.client import Client


@pytest.fixture
def credentials():
    with contextlib.closing(Coordinator("secret")) as coordinator:
        yield Credentials("127.0.0.1", coordinator.port, "secret", "job")


def gather_two(credentials):
    results = {}

    def take_part(worker):
        results[worker] = Client(credentials, worker).ask(
            "gather", lambda: None, key="k", workers=[0, 1], value=worker * 10
        )

    threads = [threading.Thread(target=take_part, args=(worker,)) for worker in (0, 1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return results


def closed_by_peer(connection):
    connection.settimeout(10)
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(4096):
            pass
    return True


def test_a_wrong_secret_is_refused(credentials):
    with pytest.raises(PermissionError, match="different job secret"):
        wire.connect(credentials.host, credentials.port, "guess")


def test_unauthenticated_connections_do_not_stall_the_job(credentials):
    with contextlib.ExitStack() as stack:
        outsiders = [
            stack.enter_context(socket.create_connection((credentials.host, credentials.port))) for _ in range(300)
        ]
        outsiders[-1].sendall(os.urandom(1000))
        outsiders[-2].sendall(b"x")
        assert gather_two(credentials) == {0: [0, 10], 1: [0, 10]}
        assert closed_by_peer(outsiders[-1]) and closed_by_peer(outsiders[0])


@pytest.mark.parametrize("length", [2, wire.MAX_MESSAGE_BYTES + 1], ids=["forged", "too long"])
def test_a_bad_frame_costs_only_its_own_link(credentials, length):
    link = wire.connect(credentials.host, credentials.port, credentials.secret)
    link.socket.send(struct.pack("!I", 32 + length) + bytes(32) + b"{}")
    assert closed_by_peer(link.socket)
    assert gather_two(credentials)[0] == [0, 10]


def test_blobs_of_any_size_keep_their_boundaries():
    blobs, links = [b"", b"a", bytes(wire.MAX_MESSAGE_BYTES + 1), b"z"], queue.SimpleQueue()
    with contextlib.closing(Coordinator("secret")) as coordinator:
        coordinator.register_handler("test", lambda link, _: links.put(link))
        with contextlib.closing(wire.connect("127.0.0.1", coordinator.port, "secret")) as near:
            near.send({"type": "handoff", "purpose": "test"})
            with contextlib.closing(links.get(timeout=10)) as far:
                threading.Thread(target=lambda: [far.send_blob(blob) for blob in blobs], daemon=True).start()
                assert [near.receive_blob() for _ in blobs] == blobs


def test_placement_on_unequal_hosts():
    assert [each[2:] for each in place("aabbbc")] == [
        (0, 2, 0, 3), (1, 2, 0, 2), (0, 3, 1, 3), (1, 3, 1, 2), (2, 3, 0, 1), (0, 1, 2, 3),
    ]  # fmt: skip


def test_ranks_are_named_in_runs():
    assert [name_ranks(each) for each in ([3], [1, 0], [7, 0, 1, 2])] == ["rank 3", "ranks 0, 1", "ranks 0-2, 7"]
