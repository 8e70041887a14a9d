"""A Spark barrier stage as a job's hosts. It has a task for each rank, and each host's first task runs the agent."""

from __future__ import annotations

import functools
import json
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

from horovod._control import Credentials, rpc
from horovod._control.coordinator import Coordinator
from horovod._control.rpc import local_end
from horovod.runner._integration import JOIN_TIMEOUT_SECONDS, AgentStream, HostInfo, Job, LinkStream, join_as_host

_WIND_DOWN_SECONDS = 10.0


class Stage:
    timeout = JOIN_TIMEOUT_SECONDS

    def __init__(
        self,
        context: Any,
        job: Job,
        coordinator: Coordinator,
        address: str,
        python: str | None,
        abort: Callable[[str], None],
    ) -> None:
        self.count = job.size  # This is an upper bound, until the first host says how many hosts there are.
        self._context, self._job, self._coordinator = context, job, coordinator
        self._address, self._python, self._abort = address, python, abort
        self._tag = ""
        self._thread: threading.Thread | None = None
        self._callers = 0

    def open(self, job_id: str, add: Callable[[HostInfo, AgentStream], object]) -> None:
        import pyspark

        def admit(link: rpc.Link, caller: rpc.Message) -> None:
            if self._callers >= self.count:  # Spark is retrying a failed stage.
                link.close()
                return
            link.send({})
            self.count, self._callers = caller["hosts"], self._callers + 1
            routes = [local_end(link.socket)]
            info = HostInfo(caller["name"], caller["order"], caller["slots"], False, routes=routes, has_secret=True)
            add(info, LinkStream(link))

        self._coordinator.register_handler("join", admit)
        self._tag = f"roundel-{job_id}"
        credentials = Credentials(self._address, self._coordinator.port, self._coordinator.secret, job_id)
        # This kind of thread inherits the caller's scheduler pool and job group.
        thread = self._thread = pyspark.InheritableThread(self._submit, args=(credentials,), daemon=True)
        thread.start()

    def explain_absence(self, present: list[HostInfo]) -> str:
        return f"Spark did not run all {self._job.size} tasks; check that other jobs leave that many slots free"

    def close(self) -> None:
        if self._thread is None:
            return
        if self._callers == self.count:
            self._thread.join(_WIND_DOWN_SECONDS)
        # We repeat this, because a cancellation misses a job that is still being submitted.
        for _ in range(int(_WIND_DOWN_SECONDS)):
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
    """The body of each task. A host's first task runs its workers, and the others only keep their slots reserved."""
    import pyspark

    task, name = pyspark.BarrierTaskContext.get(), socket.gethostname()
    gpus = task.resources()["gpu"].addresses if "gpu" in task.resources() else []
    everyone = sorted(map(json.loads, task.allGather(json.dumps([task.partitionId(), name, gpus]))))
    here = [(index, gpus) for index, host, gpus in everyone if host == name]
    if here[0][0] == task.partitionId():
        hosts = len({host for _, host, _ in everyone})
        introduction = {"name": name, "order": task.partitionId(), "slots": len(here), "hosts": hosts}
        # The task succeeds even if the job fails. The driver reports the failure, and Spark would only retry.
        join_as_host(credentials, introduction, python, [gpu for _, gpus in here for gpu in gpus], "the Spark driver")
    task.barrier()
    return []
