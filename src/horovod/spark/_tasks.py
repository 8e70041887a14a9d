"""What fixed and elastic jobs share: Spark tasks as a job's hosts. Each task runs an agent, which starts one rank."""

from __future__ import annotations

import abc
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from horovod._control import Credentials, rpc
from horovod._control.coordinator import Coordinator
from horovod._control.rpc import local_end
from horovod.runner._integration import AgentStream, HostInfo, Job, LinkStream, Parcel, join_as_host, visible_gpus
from horovod.spark.task import OWN_GPUS

_WIND_DOWN_SECONDS = 10


class Assignment(NamedTuple):
    """What each task gets through Spark's own channel, which Spark's settings can encrypt."""

    credentials: Credentials
    python: str | None
    parcel: Any  # a broadcast variable


class Tasks(abc.ABC):
    """The driver's side. `address` is where executors reach it, and `abort` ends the job with a message."""

    def __init__(
        self,
        context: Any,
        job: Job,
        parcel: Parcel,
        coordinator: Coordinator,
        address: str,
        python: str | None,
        abort: Callable[[str], None],
        spark_jobs: int = 1,  # how many run side by side
    ) -> None:
        self._context, self._job, self._coordinator = context, job, coordinator
        self._address, self._python, self._abort, self._spark_jobs = address, python, abort, spark_jobs
        self._parcel = context.broadcast(parcel)
        self._tag = ""
        self._threads: list[threading.Thread] = []
        self._callers = 0  # the tasks that have connected
        self._is_over = threading.Event()

    def open(self, job_id: str, add: Callable[[HostInfo, AgentStream], object]) -> None:
        import pyspark

        def admit(link: rpc.Link, caller: rpc.Message) -> None:
            if self._is_full():
                link.close()
                return
            link.send({})
            self._callers += 1
            info = HostInfo(caller["name"], caller["order"], 1, False, routes=[local_end(link.socket)], has_secret=True)
            add(info, LinkStream(link))

        def submit() -> None:
            self._context.addJobTag(self._tag)
            self._context.setJobDescription(self._job.title)
            credentials = Credentials(self._address, self._coordinator.port, self._coordinator.secret, job_id)
            self._submit(Assignment(credentials, self._python, self._parcel))

        self._coordinator.register_handler("join", admit)
        self._tag = f"roundel-{job_id}"
        # This kind of thread inherits the caller's scheduler pool and job group.
        self._threads = [pyspark.InheritableThread(submit, daemon=True) for _ in range(self._spark_jobs)]
        for thread in self._threads:
            thread.start()

    def explain_absence(self, present: list[HostInfo]) -> str:
        return f"Spark did not run all {self._job.size} tasks; check that other jobs leave that many slots free"

    def close(self) -> None:
        self._is_over.set()
        if self._is_full():
            for thread in self._threads:
                thread.join(_WIND_DOWN_SECONDS)
        # We repeat this, because a cancellation misses a job that is still being submitted.
        for _ in range(_WIND_DOWN_SECONDS):
            if running := next(filter(threading.Thread.is_alive, self._threads), None):
                self._context.cancelJobsWithTag(self._tag)
                running.join(1)
        if self._context._jsc is not None:  # A context that has stopped has removed its broadcasts.
            self._parcel.destroy()

    @abc.abstractmethod
    def _submit(self, assignment: Assignment) -> None:
        """Run one Spark job, on a thread of its own."""

    def _is_full(self) -> bool:
        """Whether no further task may connect."""
        return False


def gpus_of(task: Any) -> list[str]:
    return list(task.resources()["gpu"].addresses) if "gpu" in task.resources() else []


def run_rank(assignment: Assignment, name: str, order: int, own_gpus: list[str], visible: Iterable[str]) -> None:
    """In a task, run a rank until the job ends. It returns even if the job fails, since Spark would only retry."""
    variables = visible_gpus(visible) | {OWN_GPUS: ",".join(own_gpus)}
    credentials, python, parcel = assignment
    join_as_host(credentials, {"name": name, "order": order}, python, variables, parcel.value, "the Spark driver")
