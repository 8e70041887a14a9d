"""Running a function as a job, from inside the caller's process."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import Any, TextIO

import cloudpickle

from horovod._control.coordinator import Coordinator
from horovod._errors import ArgumentError
from horovod.runner._arguments import build_parser
from horovod.runner._call import Exchange
from horovod.runner._console import Console
from horovod.runner._failures import Failure, rebuild_error
from horovod.runner._host import PACKAGE_PARENT
from horovod.runner._job import Job, describe_job
from horovod.runner._supervision import supervision
from horovod.runner._supervisor import Supervisor

_WORKER = (
    "import sys; sys.path = [*filter(None, sys.path), sys.argv.pop()]; from horovod.runner._call import work; work()"
)


def run_function(func: Callable[..., Any], args: Any, kwargs: Any, executable: str | None, **chosen: Any) -> list[Any]:
    """`chosen` holds horovodrun's options, by their names in its parser."""
    python = os.fspath(executable or sys.executable)
    job, options = describe_function_job("horovod.run", func, python, **chosen)
    call = pack("horovod.run", func, args, kwargs)
    with contextlib.closing(open_console()) as console:
        if options.output_filename:
            console.copy_to(options.output_filename, job.size)
        return call_under(supervision(job, options, console, python), call, _search_path(python))


def worker_command(python: str) -> list[str]:
    return [python, "-c", _WORKER, PACKAGE_PARENT]


def describe_function_job(caller: str, func: Callable[..., Any], python: str, **chosen: Any) -> tuple[Job, Namespace]:
    options = build_parser().parse_args([])
    vars(options).update(chosen, command=worker_command(python))
    return describe_job(options)._replace(title=f"{caller}({getattr(func, '__name__', type(func).__name__)})"), options


def open_console(stdout: TextIO | None = None, stderr: TextIO | None = None, timestamps: bool = False) -> Console:
    return Console(_outlet(stdout or sys.stdout), _outlet(stderr or sys.stderr), timestamps=timestamps)


def call_under(
    oversight: contextlib.AbstractContextManager[tuple[Supervisor, Coordinator]], call: bytes, search_path: list[str]
) -> list[Any]:
    """Run the job, and return its results in rank order or raise its first failure."""
    with oversight as (supervisor, coordinator):
        exchange = Exchange(call, search_path, supervisor.report_error)
        coordinator.welcome("call", exchange.admit)
        verdict = supervisor.run()
    if supervisor.stopped_by:
        signal.raise_signal(supervisor.stopped_by)  # for the caller's own handler, now that the workers have saved
    if verdict.worker is not None and isinstance(failure := exchange.outcomes.get(verdict.worker), Failure):
        raise rebuild_error(supervisor.name_of(verdict.worker), failure)
    if verdict.exit_code:
        raise RuntimeError(verdict.message)
    results = []
    for worker in supervisor.members:
        if isinstance(result := exchange.outcomes.pop(worker, None), bytes):
            results.append(pickle.loads(result))
        elif supervisor.is_lost(worker):
            results.append(None)
        else:
            raise RuntimeError(f"{supervisor.name_of(worker)} exited before its function returned")
    return results


def pack(caller: str, func: Callable[..., Any], args: Any, kwargs: Any) -> bytes:
    if not callable(func):
        raise ArgumentError(f"{caller} needs a function, not {type(func).__name__}; pass `train`, not `train()`")
    try:
        return bytes(cloudpickle.dumps((func, tuple(args), dict(kwargs or {}))))
    except Exception as error:
        raise ArgumentError(
            f"{caller} cannot send the function and its arguments to the workers ({error}); "
            "give args as a tuple, and create open files, locks and the like inside the function"
        ) from error


def _search_path(python: str) -> list[str]:
    """Another Python keeps its own libraries."""
    folders = [os.path.abspath(folder) for folder in sys.path]
    prefixes = () if python == sys.executable else (sys.prefix + os.sep, sys.base_prefix + os.sep + "lib")
    return [folder for folder in folders if not folder.startswith(prefixes)]


def _outlet(stream: TextIO) -> int | TextIO:
    """A notebook's stream may have a descriptor, but that leads to the server's terminal and not to the cell."""
    if stream not in (sys.__stdout__, sys.__stderr__):
        return stream
    stream.flush()
    return stream.fileno()
