"""The supervisor's record of a job's agents and workers: where each worker runs, and how it ended."""

from __future__ import annotations

import dataclasses
import signal
import threading
from collections.abc import Callable, Iterable

from horovod._control.health import Error, Fault
from horovod.runner._agent import AgentMessage, Exited, Output, Signal, Start, Stop
from horovod.runner._hosts import AgentConnection, AgentGone, AgentStream, HostInfo, KeptAgents
from horovod.runner._output import Console


@dataclasses.dataclass
class WorkerRecord:
    host: AgentConnection
    rank: int | None  # None for a newcomer to an elastic job
    status: int | None = None
    error: Error | None = None
    is_signalled: bool = False

    @property
    def own_exit_code(self) -> int | None:
        """The worker's exit code, or None if it is still running or was ended by the launcher's own signal."""
        if self.status is None or (self.status < 0 and self.is_signalled):
            return None
        return self.status if self.status >= 0 else 128 - self.status


class WorkerRegistry:
    def __init__(
        self, console: Console, on_report: Callable[[AgentConnection, AgentMessage | AgentGone], None]
    ) -> None:
        """`on_report` is called on a connection's thread, with every report except output."""
        self._console, self._on_report = console, on_report
        self._hosts: list[AgentConnection] = []
        self._closers: list[threading.Thread] = []
        self.records: dict[int, WorkerRecord] = {}
        self.running: set[int] = set()

    def add_host(self, info: HostInfo, stream: AgentStream) -> AgentConnection:
        self._console.log.info(f"starting the agent on {info.name}")
        self._hosts.append(host := AgentConnection(info, stream, self._receive))
        return host

    def release(self, host: AgentConnection) -> None:
        """End the job on one host, without waiting for it."""
        self._hosts.remove(host)
        host.send(Stop())
        closer = threading.Thread(target=host.close, name="roundel-release", daemon=True)
        closer.start()
        self._closers = [*filter(threading.Thread.is_alive, self._closers), closer]

    def close(self, stop: Stop, kept: KeptAgents | None = None) -> None:
        """End the job on every host. If a restart follows, the agents stand by for it in `kept`."""
        stop = stop._replace(stands_by=bool(kept and stop.exit_code and not stop.is_final))
        hosts = list(self._hosts)
        for host in hosts:
            host.send(stop)
        for host in hosts:
            if (stream := host.close()) and kept:
                kept.keep(host.name, stream)
        for closer in self._closers:
            closer.join()

    def start(self, host: AgentConnection, request: Start, rank: int | None, address: str) -> None:
        self._console.begin(request.worker)
        self.records[request.worker] = WorkerRecord(host, rank)
        self.running.add(request.worker)
        self._console.log.info(f"starting {self.name_of(request.worker)}, at {address}")
        host.send(request)

    def signal(self, workers: Iterable[int], which: signal.Signals) -> None:
        for worker in self.running.intersection(workers):
            self.records[worker].is_signalled = True
            self.records[worker].host.send(Signal(worker, which.name))

    def running_on(self, host: AgentConnection) -> list[int]:
        return sorted(worker for worker in self.running if self.records[worker].host is host)

    def name_of(self, worker: int) -> str:
        return self.fault_of(worker, "")._replace(how="").describe().rstrip()

    def fault_of(self, worker: int, how: str) -> Fault:
        return self.complete(Fault(worker, None, "", how, None))

    def complete(self, fault: Fault) -> Fault:
        """Fill in the rank, host and error, which the coordinator does not know before the worker calls hvd.init()."""
        record = self.records[fault.worker]
        fault = fault._replace(rank=record.rank if fault.rank is None else fault.rank, host=record.host.name)
        return fault._replace(error=record.error, how=f"raised {record.error.summary}") if record.error else fault

    def _receive(self, host: AgentConnection, report: AgentMessage | AgentGone) -> None:
        # Output is written on the connection's thread, so that a slow reader slows the agent down and no queue grows.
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
