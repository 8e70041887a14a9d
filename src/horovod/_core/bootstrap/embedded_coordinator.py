"""The coordinator that rank 0 runs in its own process when the job was not started by horovodrun."""

from __future__ import annotations

import atexit
import contextlib
import hmac
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from horovod._control import Credentials, new_job_id, new_secret, rpc
from horovod._control.coordinator import Coordinator
from horovod._control.rpc import LOOPBACK, Client, every_address, for_at_most, is_loopback, own_addresses
from horovod._core.bootstrap.stores import BootstrapStore
from horovod._errors import ArgumentError

_log = logging.getLogger(__name__)
_LOCAL_ARRIVAL_SECONDS = 5.0
_CONNECT_SECONDS = 3.0  # for each of the host's addresses
_LINGER_SECONDS = 30.0
_SAME_SECRET = "Set ROUNDEL_SECRET to the same value on every rank, or on none."


def given_secret() -> str | None:
    return os.environ.get("ROUNDEL_SECRET") or None


def _job_secret(secret: str, job: str) -> str:
    # Jobs that were given the same secret still cannot be mistaken for each other.
    return hmac.digest(secret.encode(errors="surrogateescape"), job.encode(), "sha256").hex()


class ConnectInfo(NamedTuple):
    """What rank 0 publishes, so that the other ranks can connect to its coordinator."""

    addresses: Sequence[str]
    port: int
    job: str
    secret: str | None  # None when the user has given it to every rank

    def find_credentials(self) -> Credentials:
        """Try each address, and return the credentials for the first that answers. Raise LookupError if none does."""
        if not (secret := given_secret() or self.secret):
            raise ArgumentError(f"Rank 0 has ROUNDEL_SECRET, and this rank does not. {_SAME_SECRET}")
        secret, failures = _job_secret(secret, self.job), []
        is_refused = False
        for address in self.addresses:
            try:
                with contextlib.closing(rpc.connect(address, self.port, secret, _CONNECT_SECONDS)) as link:
                    return Credentials(link.socket.getpeername()[0], self.port, secret, self.job)
            except OSError as error:
                # A firewall's refusal would have an errno.
                is_refused |= isinstance(error, PermissionError) and error.errno is None
                failures.append(f"{address}: {error}")
        if is_refused and given_secret():
            raise ArgumentError(f"Rank 0 holds a different secret. {_SAME_SECRET}")
        raise LookupError(f"its port {self.port} cannot be reached at {'; '.join(failures)}")


def _addresses_to_offer(preferred: Sequence[str]) -> list[str]:
    outward = sorted((each for each in own_addresses() if not is_loopback(each)), key=lambda each: ":" in each)
    return list(dict.fromkeys([*preferred, *outward])) or [LOOPBACK]


class EmbeddedCoordinator:
    """Runs a coordinator for as long as the process lives, so that it serves every init()."""

    def __init__(self, on_one_host: bool, preferred: Sequence[str]) -> None:
        secret, job = given_secret() or new_secret(), new_job_id()
        self._coordinator = Coordinator(_job_secret(secret, job), LOOPBACK if on_one_host else every_address())
        self.credentials = Credentials(LOOPBACK, self._coordinator.port, _job_secret(secret, job), job)
        addresses = [LOOPBACK] if on_one_host else _addresses_to_offer(preferred)
        self.connect_info = ConnectInfo(addresses, self.credentials.port, job, None if given_secret() else secret)
        self._stores: list[BootstrapStore] = []
        self._opener: threading.Timer | None = None
        self._expected: set[int] = set()
        self._last_connection: tuple[Client, list[str]] | None = None
        self._pid = os.getpid()
        _embedded.append(self)

    def publish(self, store: BootstrapStore, size: int) -> None:
        store.put(json.dumps(self.connect_info))
        self._stores, self._expected = [store], set(range(size))

    def open_if_ranks_are_missing(self, store: BootstrapStore, size: int, address: str | None) -> None:
        """Stay on loopback if all ranks soon arrive from this host. Otherwise let other hosts in, through `store`.

        Kubeflow gives node 0 a loopback MASTER_ADDR, and the other nodes its name.
        """

        def open_to_other_hosts() -> None:
            if self._coordinator.count_workers() >= size or not self._expected:
                return
            try:
                addresses = _addresses_to_offer([address] if address else [])
                port = self._coordinator.also_listen_at(every_address())
                store.put(json.dumps(self.connect_info._replace(addresses=addresses, port=port)))
                self._stores.append(store)
            except (ArgumentError, OSError) as error:
                _log.warning("only ranks on this host can join: %s", error)

        self._opener = threading.Timer(_LOCAL_ARRIVAL_SECONDS, open_to_other_hosts)
        self._opener.daemon = True
        self._opener.start()

    def _withdraw(self) -> None:
        if self._opener:
            self._opener.cancel()
            self._opener.join()
        for store in self._stores:
            store.clear()

    def note_connected(self, client: Client, key: str, workers: Sequence[int]) -> None:
        if self._expected:
            self._expected -= set(workers)
            if not self._expected:  # A later program under the same launcher must not find the old entry.
                self._withdraw()
        notices = [f"done/{key}/{worker}" for worker in workers] + [f"done/{worker}" for worker in self._expected]
        self._last_connection = client, notices

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        try:
            # After a crash it does not wait, so that the launcher hears of it at once.
            if self._last_connection and not hasattr(sys, "last_value"):
                self._await_other_ranks(*self._last_connection)
                self._coordinator.finish_checks()
        finally:
            if self._expected:
                self._withdraw()
            self._coordinator.close()

    def _await_other_ranks(self, client: Client, notices: Sequence[str]) -> None:
        """Serve the other ranks a while longer. Two of them may yet connect to each other, for their first send."""
        keep_waiting = for_at_most(_LINGER_SECONDS)
        with contextlib.suppress(OSError):
            for notice in notices:
                client.ask("read", keep_waiting, key=notice)
            while self._coordinator.has_active_workers():
                keep_waiting()
                time.sleep(0.01)


_embedded: list[EmbeddedCoordinator] = []


def report_connected(client: Client, key: str, workers: Sequence[int]) -> None:
    """Report that this rank has connected a process set.

    The rank that runs the coordinator waits at exit for these reports, so that it does not cut off a slower peer.
    """
    with contextlib.suppress(OSError):  # If the coordinator is gone, nobody waits for the report.
        for notice in (f"done/{key}/{client.worker}", f"done/{client.worker}"):
            client.tell("post", key=notice, value=None)
    for coordinator in _embedded:
        if coordinator.credentials == client.credentials:
            coordinator.note_connected(client, key, workers)


@atexit.register  # This is registered at import, so that it runs after shutdown() has released the peers.
def close_coordinators() -> None:
    while _embedded:
        _embedded.pop().close()
