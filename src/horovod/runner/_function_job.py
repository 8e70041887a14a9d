"""Running a function as a job, from inside the caller's process."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import sys
from collections.abc import Callable
from typing import Any, TextIO

import cloudpickle

from horovod._errors import ArgumentError
from horovod.runner._arguments import build_parser
from horovod.runner._call import Exchange, Failure, rebuild_error
from horovod.runner._console import Console
from horovod.runner._host import PACKAGE_PARENT
from horovod.runner._job import describe_job
from horovod.runner._supervision import supervision

_WORKER = (
    "import sys; sys.path = [*filter(None, sys.path), sys.argv.pop()]; from horovod.runner._call import work; work()"
)


def run_function(func: Callable[..., Any], args: Any, kwargs: Any, executable: str | None, **chosen: Any) -> list[Any]:
    """`chosen` holds horovodrun's options, by their names in its parser."""
    python = os.fspath(executable or sys.executable)
    options = build_parser().parse_args([])
    vars(options).update(chosen, command=[python, "-c", _WORKER, PACKAGE_PARENT])
    job = describe_job(options)._replace(title=f"horovod.run({getattr(func, '__name__', type(func).__name__)})")
    call = _pack(func, args, kwargs)
    with contextlib.ExitStack() as stack:
        console = stack.enter_context(contextlib.closing(Console(_outlet(sys.stdout), _outlet(sys.stderr))))
        if options.output_filename:
            console.copy_to(options.output_filename, job.size)
        supervisor, coordinator = stack.enter_context(supervision(job, options, console, python))
        exchange = Exchange(call, _search_path(python), supervisor.report_error)
        coordinator.welcome("call", exchange.admit)
        verdict = supervisor.run()
    if supervisor.stopped_by:
        signal.raise_signal(supervisor.stopped_by)  # for the caller's own handler, now that the workers have saved
    if verdict.worker is not None and isinstance(failure := exchange.outcomes.get(verdict.worker), Failure):
        who = supervisor.name_of(verdict.worker)
        raise rebuild_error(f"{who} raised {failure.error.summary}\n\n{failure.error.traceback}", failure)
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


def _pack(func: Callable[..., Any], args: Any, kwargs: Any) -> bytes:
    if not callable(func):
        raise ArgumentError(f"horovod.run needs a function, not {type(func).__name__}; pass `train`, not `train()`")
    try:
        return bytes(cloudpickle.dumps((func, tuple(args), dict(kwargs or {}))))
    except Exception as error:
        raise ArgumentError(
            f"horovod.run cannot send the function and its arguments to the workers ({error}); "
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
