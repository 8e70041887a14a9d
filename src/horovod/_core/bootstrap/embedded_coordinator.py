"""The coordinator that rank 0 runs in its own process when the job was not started by horovodrun."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Sequence

from horovod._control import Credentials, new_job_id, new_secret
from horovod._control.coordinator import Coordinator
from horovod._control.rpc import LOOPBACK, Client, every_address, for_at_most, is_loopback, own_addresses
from horovod._core.bootstrap.boards import Board
from horovod._core.bootstrap.connect_info import LOCKED_OUT, ConnectInfo, given_secret

_LINGER_SECONDS = 30.0


def _addresses_to_offer(preferred: Sequence[str]) -> list[str]:
    outward = sorted((address for address in own_addresses() if not is_loopback(address)), key=lambda each: ":" in each)
    return list(dict.fromkeys([*preferred, *outward])) or [LOOPBACK]


class EmbeddedCoordinator:
    """Runs a coordinator for as long as the process lives, so that it serves every init()."""

    def __init__(self, on_one_host: bool, is_tmpdir_shared: bool, preferred: Sequence[str]) -> None:
        self._secret, job = given_secret() or new_secret(), new_job_id()
        self._coordinator = Coordinator(new_secret(), LOOPBACK if on_one_host else every_address())
        addresses = [LOOPBACK] if on_one_host else _addresses_to_offer(preferred)
        self.connect_info = ConnectInfo(addresses, self._coordinator.port, job, bool(given_secret()), is_tmpdir_shared)
        self.credentials = Credentials(
            LOOPBACK, self._coordinator.port, self.connect_info.job_secret(self._secret), job
        )
        self._coordinator.change_secret(self.credentials.secret)
        self._secret_file = self.connect_info.secret_file()
        self._boards: list[Board] = []
        self._report_readers: list[Callable[[], str]] = []
        self._expected: set[int] = set()
        self._last_connection: tuple[Client, list[str]] | None = None
        self._pid = os.getpid()
        _embedded.append(self)

    def invite(self, workers: Sequence[int], read_report: Callable[[], str] | None = None) -> None:
        """Leave the secret in its file until these workers have arrived. See [Note: Passing the secret]."""
        self._expected |= set(workers)
        if read_report:
            self._report_readers.append(read_report)
        if not self.connect_info.is_secret_given:
            with contextlib.suppress(OSError):  # The other ranks are then locked out, and say so.
                self._secret_file.write(self._secret)

    def publish(self, board: Board) -> None:
        board.put(json.dumps(self.connect_info))
        self._boards.append(board)
        self._report_readers.append(board.locked_out)

    def refuse_if_locked_out(self) -> None:
        if self.connect_info.is_secret_given:
            return
        for read_report in self._report_readers:
            rank = self.connect_info.rank_in(read_report())
            if rank is not None and rank in self._expected:
                self._coordinator.give_up_on(rank, f"rank {rank} {LOCKED_OUT}")

    def note_arrived(self, workers: Sequence[int]) -> None:
        if self._expected:
            self._expected -= set(workers)
            if not self._expected:  # A later program under the same launcher must not find the old entry.
                self._withdraw()

    def _withdraw(self) -> None:
        for board in self._boards:
            board.clear()
        self._boards, self._report_readers = [], []
        self._secret_file.remove()

    def note_connected(self, client: Client, key: str, workers: Sequence[int]) -> None:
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


def embedded_for(credentials: Credentials) -> EmbeddedCoordinator | None:
    """Return the coordinator with these credentials, if this process runs it."""
    return next((coordinator for coordinator in _embedded if coordinator.credentials == credentials), None)


def report_connected(client: Client, key: str, workers: Sequence[int]) -> None:
    """Report that this rank has connected a process set.

    The rank that runs the coordinator waits at exit for these reports, so that it does not cut off a slower peer.
    """
    with contextlib.suppress(OSError):  # If the coordinator is gone, nobody waits for the report.
        for notice in (f"done/{key}/{client.worker}", f"done/{client.worker}"):
            client.tell("post", key=notice, value=None)
    if coordinator := embedded_for(client.credentials):
        coordinator.note_connected(client, key, workers)


@atexit.register  # This is registered at import, so that it runs after shutdown() has released the peers.
def close_coordinators() -> None:
    while _embedded:
        _embedded.pop().close()
