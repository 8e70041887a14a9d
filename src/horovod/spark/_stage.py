"""A barrier stage as a job's hosts: it has a task for each rank, and each host's first task relays for an agent."""

from __future__ import annotations

import contextlib
import functools
import json
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

from horovod._control import Credentials, new_secret, rpc
from horovod._control.coordinator import Coordinator
from horovod._control.rpc import every_address
from horovod.runner import _network
from horovod.runner._console import Console
from horovod.runner._fixed_job import FixedSupervisor
from horovod.runner._hired import job_here
from horovod.runner._host import Line, Seat
from horovod.runner._job import Job
from horovod.runner._joining import Relay, knock
from horovod.runner._meeting import PATIENCE_SECONDS, LinkLine
from horovod.runner._supervisor import Supervisor

_WIND_DOWN_SECONDS = 10.0


@contextlib.contextmanager
def supervision(
    context: Any, job: Job, console: Console, python: str | None
) -> Iterator[tuple[Supervisor, Coordinator]]:
    is_local = context._jsc.sc().isLocal()
    address = _network.LOOPBACK if is_local else context.getConf().get("spark.driver.host").strip("[]")
    with contextlib.closing(Coordinator(new_secret(), address if is_local else every_address())) as coordinator:
        stage = Stage(context, job, coordinator, address, python, lambda message: supervisor.abort(message))
        supervisor: Supervisor = FixedSupervisor(job, console, coordinator, stage)
        with contextlib.closing(stage):
            yield supervisor, coordinator


class Stage:
    patience = PATIENCE_SECONDS

    def __init__(
        self,
        context: Any,
        job: Job,
        coordinator: Coordinator,
        address: str,
        python: str | None,
        abort: Callable[[str], None],
    ) -> None:
        self.count = job.size  # until the first host says how many there are
        self._context, self._job, self._coordinator = context, job, coordinator
        self._address, self._python, self._abort = address, python, abort
        self._tag = ""
        self._thread: threading.Thread | None = None
        self._callers = 0

    def open(self, job_id: str, add: Callable[[Seat, Line], object]) -> None:
        import pyspark

        def admit(link: rpc.Link, caller: rpc.Message) -> None:
            if self._callers >= self.count:  # Spark is trying a failed stage again
                link.close()
                return
            link.send({})
            self.count, self._callers = caller["hosts"], self._callers + 1
            routes = [_network.local_end(link.socket)]
            seat = Seat(caller["name"], caller["order"], caller["slots"], False, routes=routes, has_secret=True)
            add(seat, LinkLine(link))

        self._coordinator.welcome("join", admit)
        self._tag = f"roundel-{job_id}"
        credentials = Credentials(self._address, self._coordinator.port, self._coordinator.secret, job_id)
        # It inherits the caller's scheduler pool and job group.
        thread = self._thread = pyspark.InheritableThread(self._submit, args=(credentials,), daemon=True)
        thread.start()

    def explain_absence(self, present: list[Seat]) -> str:
        return f"Spark did not run all {self._job.size} tasks; check that other jobs leave that many slots free"

    def close(self) -> None:
        if self._thread is None:
            return
        if self._callers == self.count:
            self._thread.join(_WIND_DOWN_SECONDS)
        for _ in range(int(_WIND_DOWN_SECONDS)):  # a cancellation misses a job that is still being submitted
            if self._thread.is_alive():
                self._context.cancelJobsWithTag(self._tag)
                self._thread.join(1)

    def _submit(self, credentials: Credentials) -> None:
        size = self._job.size
        try:
            self._context.addJobTag(self._tag)
            self._context.setJobDescription(self._job.title)
            tasks = self._context.parallelize(range(size), size).barrier()
            tasks.mapPartitions(functools.partial(_hold_slot, credentials, self._python)).collect()
        except Exception as error:
            self._abort(f"Spark's tasks failed: {error}")


def _hold_slot(credentials: Credentials, python: str | None, _rows: Iterator[int]) -> list[None]:
    """A task's whole life."""
    import pyspark

    task, name = pyspark.BarrierTaskContext.get(), socket.gethostname()
    gpus = task.resources()["gpu"].addresses if "gpu" in task.resources() else []
    everyone = sorted(map(json.loads, task.allGather(json.dumps([task.partitionId(), name, gpus]))))
    here = [(index, gpus) for index, host, gpus in everyone if host == name]
    if here[0][0] == task.partitionId():
        hosts = len({host for _, host, _ in everyone})
        introduction = {"name": name, "order": task.partitionId(), "slots": len(here), "hosts": hosts}
        link, _, early_orders = knock(credentials.host, credentials.port, credentials.secret, introduction)
        job = job_here(python, [gpu for _, gpus in here for gpu in gpus])
        with contextlib.closing(link):  # the driver has the verdict; a task that failed would only be retried
            Relay(job, credentials.job, credentials.secret, LinkLine(link), "the Spark driver").run(early_orders)
    task.barrier()
    return []
