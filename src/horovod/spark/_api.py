"""horovod.spark.run."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn, TextIO

from horovod._errors import ArgumentError
from horovod._extras import require
from horovod.runner._function_job import call_under, describe_function_job, open_console, pack
from horovod.runner._hired import as_interfaces, as_variables
from horovod.runner._job import seconds_from_environment
from horovod.runner._meeting import PATIENCE_SECONDS
from horovod.spark._stage import supervision

_NAME = "horovod.spark.run"


def run(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    start_timeout: float | None = None,
    use_mpi: bool | None = None,
    use_gloo: bool | None = None,
    extra_mpi_args: str | None = None,
    env: Mapping[str, str] | None = None,
    stdout: TextIO | None = None,
    stderr: TextIO | None = None,
    verbose: int = 1,
    nics: Collection[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    executable: str | None = None,
) -> list[Any]:
    """Call `fn(*args, **kwargs)` on one rank for each of `num_proc` Spark tasks, and return the results in rank order.

    `num_proc` defaults to Spark's default parallelism. The MPI and Gloo options are ignored. When a rank raises, the
    job ends, and this raises as horovod.run does. So it does when Spark has too few slots after `start_timeout`.
    """
    context = _active_context()
    job, _ = describe_function_job(
        _NAME,
        fn,
        executable or sys.executable,
        num_proc=context.defaultParallelism if num_proc is None else num_proc,
        start_timeout=start_timeout or seconds_from_environment("HOROVOD_SPARK_START_TIMEOUT"),
        nics=as_interfaces(nics),
        verbose=(verbose or 0) > 1,
    )
    job = job._replace(variables=job.variables | as_variables(env))
    call = pack(_NAME, fn, args, kwargs)
    _wait_for_slots(context, job.size, job.start_timeout or PATIENCE_SECONDS)
    with contextlib.closing(open_console(stdout, stderr, prefix_output_with_timestamp)) as console:
        return call_under(supervision(context, job, console, executable), call, [])


def run_elastic(*args: Any, **kwargs: Any) -> NoReturn:
    """Not supported: Spark ends a barrier stage when it loses one task."""
    raise NotImplementedError(
        "horovod.spark.run_elastic is not supported by Roundel. Use horovod.spark.run and resume from a checkpoint, "
        "or run the elastic job with horovod.ray.RayExecutor(min_workers=...) or `horovodrun --min-np`."
    )


def _active_context() -> Any:
    if (context := require("pyspark", "spark").SparkContext._active_spark_context) is None:
        raise ArgumentError(
            f"{_NAME} needs a running SparkContext; call SparkSession.builder.getOrCreate() first, "
            "and not through Spark Connect"
        )
    return context


def _wait_for_slots(context: Any, size: int, patience: float) -> None:
    """Spark itself would retry in silence for ten minutes."""
    scala = context._jsc.sc()
    deadline = time.monotonic() + (0 if scala.isLocal() else patience)
    while (slots := scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile())) < size:
        if time.monotonic() >= deadline:
            raise RuntimeError(
                f"num_proc is {size}, and Spark can run only {slots} tasks at once; "
                "lower num_proc, or give Spark more executors or cores"
            )
        time.sleep(0.5)
