"""The caller's side of a function job: it sends the pickled call to the workers, and collects their results."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import re
import shlex
import signal
import sys
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TextIO

import cloudpickle
import xxhash

from horovod._control import rpc
from horovod._control.coordinator import Coordinator
from horovod._control.health import Error
from horovod._errors import ArgumentError
from horovod._installation import PACKAGE_PARENT
from horovod._settings import RUN_COMMAND, variable_of
from horovod.runner._cli import build_parser, describe_job, open_outputs, open_supervisor
from horovod.runner._driver import JobResult, Supervisor
from horovod.runner._function.worker import Failure, rebuild_error
from horovod.runner._hosts import MOST_RANKS
from horovod.runner._output import Console

Supervised = contextlib.AbstractContextManager[tuple[Supervisor, Coordinator]]

_WORKER = (
    "import sys; sys.path = [*filter(None, sys.path), sys.argv.pop()]; "
    "from horovod.runner._function.worker import main; main()"
)


class Parcel(NamedTuple):
    pickled_call: bytes
    variables: dict[str, str]


class FunctionJob:
    """A call to make on every rank. `caller` names the public function in errors and in `horovodrun --status`.

    `flags` holds horovodrun's options, under their names in its parser. Raises ArgumentError if they do not fit
    together, or if the call cannot be pickled.
    """

    def __init__(
        self,
        caller: str,
        func: Callable[..., Any],
        args: Any = (),
        kwargs: Any = None,
        python: str | None = None,
        env: Mapping[str, Any] | None = None,
        **flags: Any,
    ) -> None:
        self.python = os.fspath(python or sys.executable)
        self.options = build_parser().parse_args([])
        vars(self.options).update(flags, command=worker_command(self.python))
        job = describe_job(self.options)
        if job.size > MOST_RANKS:
            raise ArgumentError(f"{caller} can start at most {MOST_RANKS:,} ranks, not {job.size:,}")
        title = f"{caller}({getattr(func, '__name__', type(func).__name__)})"
        self._own_variables = as_variables(env)
        self.job = job._replace(title=title, variables=job.variables | self._own_variables)
        self._pickled_call = _pickle_call(caller, func, args, kwargs)
        if job.keeps_checkpoints or variable_of("checkpoint_dir") in self._own_variables:
            self.job.variables[RUN_COMMAND] = _describe_call(title, func, args, kwargs)

    def take_parcel(self) -> Parcel:
        """Return what may hold credentials, for the caller to deliver. The job's own links will not carry it."""
        parcel = Parcel(self._pickled_call, self._own_variables)
        self._pickled_call = b""
        self.job = self.job._replace(unsent_variables=frozenset(self._own_variables))
        return parcel

    def run(self, supervised: Supervised, search_path: Sequence[str] = ()) -> list[Any]:
        """Run the job, and return its results in rank order or raise its first failure."""
        with supervised as (supervisor, coordinator):
            server = CallServer(self._pickled_call, list(search_path), supervisor.report_error)
            coordinator.register_handler("call", server.admit)
            result = supervisor.run()
        return _collect_results(supervisor, result, server.outcomes)


def run_function(func: Callable[..., Any], args: Any, kwargs: Any, executable: str | None, **flags: Any) -> list[Any]:
    call = FunctionJob("horovod.run", func, args, kwargs, executable, **flags)
    with contextlib.closing(open_console()) as console, contextlib.ExitStack() as outputs:
        if call.options.output_filename:
            console.copy_to(call.options.output_filename, call.job.size)
        open_outputs(call.job, call.options, console, outputs)
        supervised = open_supervisor(call.job, call.options, console, call.python)
        return call.run(supervised, _search_path(call.python))


def as_variables(given: Mapping[str, Any] | None) -> dict[str, str]:
    return {name: str(value) for name, value in (given or {}).items()}


def worker_command(python: str) -> list[str]:
    return [python, "-c", _WORKER, PACKAGE_PARENT]


def open_console(stdout: TextIO | None = None, stderr: TextIO | None = None, timestamps: bool = False) -> Console:
    return Console(_target(stdout or sys.stdout), _target(stderr or sys.stderr), timestamps=timestamps)


def _collect_results(supervisor: Supervisor, result: JobResult, outcomes: dict[int, bytes | Failure]) -> list[Any]:
    if supervisor.stopped_by:
        # The workers have had time to save, so the caller's own handler can now see the signal.
        signal.raise_signal(supervisor.stopped_by)
    if result.worker is not None and isinstance(failure := outcomes.get(result.worker), Failure):
        raise rebuild_error(supervisor.name_of(result.worker), failure)
    if result.exit_code:
        raise RuntimeError(result.message)
    results = []
    for worker in supervisor.members:
        if isinstance(pickled := outcomes.pop(worker, None), bytes):
            results.append(pickle.loads(pickled))
        elif supervisor.is_lost(worker):
            results.append(None)
        else:
            raise RuntimeError(f"{supervisor.name_of(worker)} exited before its function returned")
    return results


def _describe_call(title: str, func: Callable[..., Any], args: Any, kwargs: Any) -> str:
    """Return what stands for a command line in checkpoints. The arguments are hashed, since they may be secret."""
    captured = _variables(func) if isinstance(func, types.FunctionType) else []
    scalars = [(name, value) for name, value in captured if isinstance(value, int | float | str)]
    text = re.sub(r" at 0x[0-9a-f]+", "", repr((args, kwargs, scalars)))
    return f"{shlex.join(sys.argv)}: {title} with arguments {xxhash.xxh32_hexdigest(ascii(text).encode())}"


def _pickle_call(caller: str, func: Callable[..., Any], args: Any, kwargs: Any) -> bytes:
    if not callable(func):
        raise ArgumentError(f"{caller} needs a function, not {type(func).__name__}; pass `train`, not `train()`")
    try:
        return bytes(cloudpickle.dumps((func, tuple(args), dict(kwargs or {}))))
    except Exception as error:
        raise ArgumentError(
            f"{caller} cannot send {_culprit(func, args, kwargs)} to the workers ({error}); "
            "give args as a tuple, and create open files, locks and the like inside the function"
        ) from error


def _culprit(func: Any, args: Any, kwargs: Any) -> str:
    """Name the argument, or the variable that the function uses, that cannot be pickled."""
    places = {f"args[{at}]": value for at, value in enumerate(args)} if isinstance(args, list | tuple) else {}
    places |= {f"kwargs[{key!r}]": value for key, value in kwargs.items()} if isinstance(kwargs, dict) else {}
    name, places = "the function and its arguments", places | {"the function": func}
    seen = set()
    while culprits := [
        (label, place) for label, place in places.items() if id(place) not in seen and not _pickles(place)
    ]:
        name, value = culprits[0]
        seen.add(id(value))
        if isinstance(value, types.FunctionType):
            places = {f"the variable {key!r} that {value.__name__}() uses": item for key, item in _variables(value)}
        elif isinstance(value, dict):
            places = {f"item {key!r} of {name}": item for key, item in value.items()}
        elif isinstance(value, functools.partial):
            places = {
                f"argument {key!r} of {name}": item for key, item in (*enumerate(value.args), *value.keywords.items())
            }
            places["the function"] = value.func
        else:
            attributes = getattr(getattr(value, "__self__", value), "__dict__", {})
            places = {f"attribute {key!r} of {name}": attribute for key, attribute in attributes.items()}
    return name


def _variables(function: types.FunctionType) -> list[tuple[str, Any]]:
    """The closure's variables, and the globals that the function or one inside it names."""
    found, codes = [], [function.__code__]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet assigned
            found.append((name, cell.cell_contents))
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
        found += [(name, function.__globals__[name]) for name in code.co_names if name in function.__globals__]
    return found


def _pickles(value: Any) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True


def _search_path(python: str) -> list[str]:
    """Return the sys.path for the workers. If they run another Python, leave this one's libraries out."""
    folders = [os.path.abspath(folder) for folder in sys.path]
    prefixes = () if python == sys.executable else (sys.prefix + os.sep, sys.base_prefix + os.sep + "lib")
    return [folder for folder in folders if not folder.startswith(prefixes)]


def _target(stream: TextIO) -> int | TextIO:
    """Return the descriptor of a real standard stream, and any other stream as it is.

    A notebook's stream may have a descriptor too, but that leads to the server's terminal and not to the cell.
    """
    if stream not in (sys.__stdout__, sys.__stderr__):
        return stream
    stream.flush()
    return stream.fileno()


class CallServer:
    """Sends the call to each worker. `outcomes` holds each one's pickled result or its Failure, in order of arrival."""

    def __init__(self, call: bytes, search_path: list[str], on_error: Callable[[int, Error], None]) -> None:
        self.outcomes: dict[int, bytes | Failure] = {}
        self._blobs, self._on_error = [pickle.dumps(search_path), call], on_error

    def admit(self, link: rpc.Link, handoff: rpc.Message) -> None:
        threading.Thread(target=self._serve, args=(link, handoff["worker"]), name="roundel-call", daemon=True).start()

    def _serve(self, link: rpc.Link, worker: int) -> None:
        with contextlib.closing(link), contextlib.suppress(OSError):  # If the worker dies, the supervisor reports it.
            for blob in self._blobs:
                link.send_blob(blob)
            outcome = self.outcomes[worker] = pickle.loads(link.receive_blob())
            if isinstance(outcome, Failure):
                self._on_error(worker, outcome.error)
            link.send_blob()
