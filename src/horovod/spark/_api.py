"""horovod.spark.run and run_elastic."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TextIO

from horovod._control.rpc import LOOPBACK, every_address
from horovod._errors import ArgumentError
from horovod._extras import require
from horovod._settings import TIME_LIMIT, read_variable
from horovod.runner._integration import JOIN_TIMEOUT_SECONDS, FunctionJob, as_interfaces, run_on_hosts
from horovod.spark._elastic import ElasticTasks
from horovod.spark._stage import BarrierStage
from horovod.spark._tasks import Tasks

_COOLDOWN_SECONDS = 1.0, 60.0  # A task whose worker has failed starts another, later after each failure.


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
    context = active_context(name := "horovod.spark.run")
    size = context.defaultParallelism if num_proc is None else num_proc
    call = FunctionJob(name, fn, args, kwargs, executable, env, **_flags(size, start_timeout, verbose, nics))
    _wait_for_slots(context, call.job.size, call.job.start_timeout or JOIN_TIMEOUT_SECONDS)
    return _run_in_tasks(call, context, BarrierStage, executable, stdout, stderr, prefix_output_with_timestamp)


def run_elastic(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    start_timeout: float | None = None,
    elastic_timeout: float | None = None,
    reset_limit: int | None = None,
    env: Mapping[str, str] | None = None,
    stdout: TextIO | None = None,
    stderr: TextIO | None = None,
    verbose: int = 1,
    nics: Collection[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[Any]:
    """Act like run(), for a function that uses `hvd.elastic.run`. Return the last generation's results.

    The job starts with `num_proc` workers, goes on with as few as `min_num_proc`, and grows to `max_num_proc` when
    Spark has the slots. Both default to `num_proc`; `min_np` and `max_np` are their older names.
    """
    context = active_context(name := "horovod.spark.run_elastic")
    size = context.defaultParallelism if num_proc is None else num_proc
    flags: dict[str, Any] = _flags(size, start_timeout, verbose, nics) | {
        "min_num_proc": next(count for count in (min_np, min_num_proc, size) if count is not None),
        "max_num_proc": next(count for count in (max_np, max_num_proc, size) if count is not None),
        "elastic_timeout": elastic_timeout,
        "reset_limit": reset_limit,
        "cooldown_range": _COOLDOWN_SECONDS,
    }
    call = FunctionJob(name, fn, args, kwargs, env=env, **flags)
    if context._jsc.sc().isLocal():  # A cluster may add executors only once tasks are waiting.
        _wait_for_slots(context, call.job.size, 0)
    tasks = functools.partial(ElasticTasks, spark_jobs=call.options.max_num_proc)
    return _run_in_tasks(call, context, tasks, None, stdout, stderr, prefix_output_with_timestamp)


def _flags(size: int, start_timeout: float | None, verbose: int, nics: Collection[str] | None) -> dict[str, Any]:
    """Return the options of horovodrun that both kinds of job take."""
    return {
        "num_proc": size,
        "start_timeout": start_timeout or read_variable("HOROVOD_SPARK_START_TIMEOUT", TIME_LIMIT),
        "nics": as_interfaces(nics),
        "verbose": (verbose or 0) > 1,
    }


def _run_in_tasks(
    call: FunctionJob,
    context: Any,
    make_tasks: Callable[..., Tasks],
    executable: str | None,
    stdout: TextIO | None,
    stderr: TextIO | None,
    timestamps: bool,
) -> list[Any]:
    is_local = context._jsc.sc().isLocal()
    address = LOOPBACK if is_local else context.getConf().get("spark.driver.host").strip("[]")
    parcel = call.take_parcel()
    return run_on_hosts(
        call,
        address if is_local else every_address(),
        lambda coordinator, abort: contextlib.closing(
            make_tasks(context, call.job, parcel, coordinator, address, executable, abort)
        ),
        stdout,
        stderr,
        timestamps,
    )


def active_context(caller: str) -> Any:
    if (context := require("pyspark", "spark").SparkContext._active_spark_context) is None:
        raise ArgumentError(
            f"{caller} needs a running SparkContext; call SparkSession.builder.getOrCreate() first, "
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
