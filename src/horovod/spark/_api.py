"""horovod.spark.run."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn, TextIO

from horovod._control.rpc import LOOPBACK, every_address
from horovod._errors import ArgumentError
from horovod._extras import require
from horovod._settings import TIME_LIMIT, read_variable
from horovod.runner._integration import JOIN_TIMEOUT_SECONDS, FunctionJob, as_interfaces, run_on_hosts
from horovod.spark._stage import Stage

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
    call = FunctionJob(
        _NAME,
        fn,
        args,
        kwargs,
        executable,
        env,
        num_proc=context.defaultParallelism if num_proc is None else num_proc,
        start_timeout=start_timeout or read_variable("HOROVOD_SPARK_START_TIMEOUT", TIME_LIMIT),
        nics=as_interfaces(nics),
        verbose=(verbose or 0) > 1,
    )
    _wait_for_slots(context, call.job.size, call.job.start_timeout or JOIN_TIMEOUT_SECONDS)
    is_local = context._jsc.sc().isLocal()
    address = LOOPBACK if is_local else context.getConf().get("spark.driver.host").strip("[]")
    return run_on_hosts(
        call,
        address if is_local else every_address(),
        lambda coordinator, abort: contextlib.closing(
            Stage(context, call.job, coordinator, address, executable, abort)
        ),
        stdout,
        stderr,
        prefix_output_with_timestamp,
    )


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


def _wait_for_slots(context: Any, size: int, timeout: float) -> None:
    """Wait until Spark can run `size` tasks at once, or raise. Spark itself would retry silently for ten minutes."""
    scala = context._jsc.sc()
    deadline = time.monotonic() + (0 if scala.isLocal() else timeout)
    while (slots := scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile())) < size:
        if time.monotonic() >= deadline:
            raise RuntimeError(
                f"num_proc is {size}, and Spark can run only {slots} tasks at once; "
                "lower num_proc, or give Spark more executors or cores"
            )
        time.sleep(0.5)
