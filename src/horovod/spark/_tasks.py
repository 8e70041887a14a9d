"""What fixed and elastic jobs share: Spark tasks as a job's hosts. Each task runs an agent, which starts one rank."""

from __future__ import annotations

import abc
import threading
from collections.abc import Callable, Iterable
from typing import Any

from horovod._control import Credentials, rpc
from horovod._control.coordinator import Coordinator
from horovod._control.rpc import local_end
from horovod.runner._integration import AgentStream, HostInfo, Job, LinkStream, join_as_host, visible_gpus
from horovod.spark.task import OWN_GPUS

_WIND_DOWN_SECONDS = 10


class Tasks(abc.ABC):
    """The driver's side. `address` is where executors reach it, and `abort` ends the job with a message."""

    def __init__(
        self,
        context: Any,
        job: Job,
        coordinator: Coordinator,
        address: str,
        python: str | None,
        abort: Callable[[str], None],
    ) -> None:
        self._context, self._job, self._coordinator = context, job, coordinator
        self._address, self._python, self._abort = address, python, abort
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
            self._submit(Credentials(self._address, self._coordinator.port, self._coordinator.secret, job_id))

        self._coordinator.register_handler("join", admit)
        self._tag = f"roundel-{job_id}"
        # This kind of thread inherits the caller's scheduler pool and job group.
        self._threads = [pyspark.InheritableThread(submit, daemon=True) for _ in range(self._spark_jobs())]
        for thread in self._threads:
            thread.start()

    def explain_absence(self, present: list[HostInfo]) -> str:
        return f"Spark did not run all {self._job.size} tasks; check that other jobs leave that many slots free"

    def close(self) -> None:
        self._is_over.set()
        for thread in self._threads if self._is_full() else ():
            thread.join(_WIND_DOWN_SECONDS)
        # We repeat this, because a cancellation misses a job that is still being submitted.
        for _ in range(_WIND_DOWN_SECONDS):
            if running := next(filter(threading.Thread.is_alive, self._threads), None):
                self._context.cancelJobsWithTag(self._tag)
                running.join(1)

    @abc.abstractmethod
    def _spark_jobs(self) -> int:
        """Return how many Spark jobs run side by side."""

    @abc.abstractmethod
    def _submit(self, credentials: Credentials) -> None:
        """Run one of those jobs, on a thread of its own."""

    @abc.abstractmethod
    def _is_full(self) -> bool:
        """Whether no further task may connect."""


def gpus_of(task: Any) -> list[str]:
    return list(task.resources()["gpu"].addresses) if "gpu" in task.resources() else []


def run_rank(
    credentials: Credentials, python: str | None, name: str, order: int, own_gpus: list[str], visible: Iterable[str]
) -> None:
    """In a task, run a rank until the job ends. It returns even if the job fails, since Spark would only retry."""
    variables = visible_gpus(visible) | {OWN_GPUS: ",".join(own_gpus)}
    join_as_host(credentials, {"name": name, "order": order}, python, variables, "the Spark driver")
