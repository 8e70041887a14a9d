"""A job of a fixed size, as a Spark barrier stage."""

from __future__ import annotations

import functools
import json
import os
import socket
from collections.abc import Iterator

from horovod.runner._integration import JOIN_TIMEOUT_SECONDS
from horovod.spark._tasks import Assignment, Tasks, gpus_of, run_rank


class BarrierStage(Tasks):
    timeout = JOIN_TIMEOUT_SECONDS

    @property
    def count(self) -> int:
        return self._job.size

    def _is_full(self) -> bool:
        return self._callers >= self.count  # A further caller is Spark's retry of a failed stage.

    def _submit(self, assignment: Assignment) -> None:
        try:
            tasks = self._context.parallelize(range(self.count), self.count).barrier()
            tasks.mapPartitions(functools.partial(_task, assignment)).collect()
        except Exception as error:
            self._abort(f"Spark's tasks failed: {error}")


def _task(assignment: Assignment, _rows: Iterator[int]) -> list[None]:
    """Tasks that share a host and a YARN container have consecutive ranks, and see each other's GPUs."""
    import pyspark

    task, place = pyspark.BarrierTaskContext.get(), [socket.gethostname(), os.environ.get("CONTAINER_ID", "")]
    everyone = sorted(map(json.loads, task.allGather(json.dumps([task.partitionId(), place, gpus_of(task)]))))
    places = [task_place for _, task_place, _ in everyone]
    order = sorted(range(len(places)), key=lambda index: places.index(places[index])).index(task.partitionId())
    number = list(dict.fromkeys(container for host, container in places if host == place[0])).index(place[1])
    visible = [gpu for _, other_place, gpus in everyone if other_place == place for gpu in gpus]
    run_rank(assignment, f"{place[0]}~{number}" if number else place[0], order, gpus_of(task), visible)
    task.barrier()
    return []
