"""An elastic job on Spark. Each possible worker is a Spark job of one task, so that losing it ends no other."""

from __future__ import annotations

import functools
import socket
import threading
from collections.abc import Callable, Iterator

from horovod.runner._integration import JOIN_TIMEOUT_SECONDS, AgentStream, HostInfo
from horovod.spark._tasks import Assignment, Tasks, gpus_of, run_rank

_RETRY_SECONDS = 1.0


class ElasticTasks(Tasks):
    def open(self, job_id: str, add: Callable[[HostInfo, AgentStream], object]) -> None:
        super().open(job_id, add)
        threading.Thread(target=self._limit_the_start, name="roundel-spark-start", daemon=True).start()

    def how_to_rejoin(self, name: str) -> str:
        return "Spark is asked for another task"

    def _limit_the_start(self) -> None:
        seconds = min(self._job.start_timeout or JOIN_TIMEOUT_SECONDS, threading.TIMEOUT_MAX)
        if not self._is_over.wait(seconds) and self._callers < self._job.size:
            self._abort(f"the start timed out after {seconds:g} s: {self.explain_absence([])}")

    def _submit(self, assignment: Assignment) -> None:
        while not self._is_over.is_set():
            try:
                self._context.parallelize([0], 1).foreachPartition(functools.partial(_task, assignment))
            except Exception as error:
                # A lost task is replaced, unless the job was cancelled or its tasks cannot start.
                if "cancelled" in str(error) or not self._callers or self._context._jsc is None:
                    self._abort(f"Spark's tasks failed: {error}")
                    return
            self._is_over.wait(_RETRY_SECONDS)


def _task(assignment: Assignment, _rows: Iterator[int]) -> None:
    import pyspark

    gpus = gpus_of(pyspark.TaskContext.get())
    run_rank(assignment, socket.gethostname(), 0, gpus, gpus)
