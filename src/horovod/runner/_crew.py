"""A job's agents and workers: where each worker runs, and what has become of it."""

from __future__ import annotations

import dataclasses
import signal
import threading
from collections.abc import Callable, Iterable

from horovod._control.health import Error, Fault
from horovod.runner._console import Console
from horovod.runner._host import AgentGone, Host, Line, Seat
from horovod.runner._protocol import Exited, Message, Output, Signal, Start, Stop


@dataclasses.dataclass
class Record:
    host: Host
    rank: int | None  # None for a newcomer to an elastic job
    status: int | None = None
    error: Error | None = None
    is_signalled: bool = False

    @property
    def own_exit_code(self) -> int | None:
        """None while it runs, or if the launcher's own signal ended it."""
        if self.status is None or (self.status < 0 and self.is_signalled):
            return None
        return self.status if self.status >= 0 else 128 - self.status


class Crew:
    def __init__(
        self, console: Console, on_report: Callable[[Host, Message | AgentGone], None], tell: Callable[[str], None]
    ) -> None:
        """`on_report` is called on a host's thread, with all but output."""
        self._console, self._on_report, self._tell = console, on_report, tell
        self._hosts: list[Host] = []
        self._closers: list[threading.Thread] = []
        self.records: dict[int, Record] = {}
        self.running: set[int] = set()

    def add_host(self, seat: Seat, line: Line) -> Host:
        self._tell(f"starting the agent on {seat.name}")
        self._hosts.append(host := Host(seat, line, self._receive))
        return host

    def release(self, host: Host) -> None:
        """End the job on one host, without waiting for it."""
        self._hosts.remove(host)
        host.send(Stop())
        closer = threading.Thread(target=host.close, name="roundel-release", daemon=True)
        closer.start()
        self._closers = [*filter(threading.Thread.is_alive, self._closers), closer]

    def close(self, farewell: Stop) -> None:
        hosts = list(self._hosts)
        for host in hosts:
            host.send(farewell)
        for host in hosts:
            host.close()
        for closer in self._closers:
            closer.join()

    def start(self, host: Host, order: Start, rank: int | None, address: str) -> None:
        self._console.begin(order.worker)
        self.records[order.worker] = Record(host, rank)
        self.running.add(order.worker)
        self._tell(f"starting {self.name_of(order.worker)}, at {address}")
        host.send(order)

    def signal(self, workers: Iterable[int], which: signal.Signals) -> None:
        for worker in self.running.intersection(workers):
            self.records[worker].is_signalled = True
            self.records[worker].host.send(Signal(worker, which.name))

    def running_on(self, host: Host) -> list[int]:
        return sorted(worker for worker in self.running if self.records[worker].host is host)

    def name_of(self, worker: int) -> str:
        return self.fault_of(worker, "")._replace(how="").describe().rstrip()

    def fault_of(self, worker: int, how: str) -> Fault:
        return self.complete(Fault(worker, None, "", how, 0, None))

    def complete(self, fault: Fault) -> Fault:
        """Add what the coordinator cannot know of a worker that has not called hvd.init()."""
        record = self.records[fault.worker]
        fault = fault._replace(rank=record.rank if fault.rank is None else fault.rank, host=record.host.name)
        return fault._replace(error=record.error, how=f"raised {record.error.summary}") if record.error else fault

    def _receive(self, host: Host, report: Message | AgentGone) -> None:
        # Output is written on the host's thread, so that a slow reader holds the agent back and fills no queue.
        if isinstance(report, Output):
            self._console.write(report.worker, report.stream, report.payload)
            return
        if isinstance(report, Exited):
            self._console.finish(report.worker)
        self._on_report(host, report)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with code {status}"
    try:
        return f"was killed by {signal.Signals(-status).name} (signal {-status})"
    except ValueError:
        return f"was killed by signal {-status}"
