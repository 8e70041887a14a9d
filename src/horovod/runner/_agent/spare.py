"""One spare process, as its agent sees it. See [Note: Spares]."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import socket
import time

from horovod import _spare, _variables
from horovod.runner._agent.process_tree import signal_group
from horovod.runner._agent.protocol import READ_SIZE, Start
from horovod.runner._agent.worker import Worker, worker_environment

_PLACEHOLDER = "spare"
_STALL_SECONDS = 3.0


class Spare:
    """It is started as a worker is. Its output stays in its pipes, which are read only if it becomes a worker."""

    def __init__(self, model: Start, most_statements: int) -> None:
        self.model = model
        self.request: Start | None = None  # the worker that it has been called to be
        self.is_ready = False
        self.statements = 0
        self._environment = worker_environment(model)
        self._environment |= dict.fromkeys(_spare.OF_AN_ATTEMPT.intersection(self._environment), _PLACEHOLDER)
        self._identity = _identity_of(model)
        self._temporary: list[str] = []
        self._unread = b""
        self._progress = 0.0, 0.0  # its CPU time, and when that last grew
        with contextlib.ExitStack() as its_ends, contextlib.ExitStack() as our_ends:
            self.channel, theirs = socket.socketpair()
            our_ends.enter_context(self.channel)
            its_ends.enter_context(theirs)
            self.input: int | None = None
            if model.takes_input:
                stdin, self.input = _pipe(its_ends, our_ends)
            else:
                its_ends.callback(os.close, stdin := os.open(os.devnull, os.O_RDWR))
            (self.stdout, stdout), (self.stderr, stderr) = _pipe(our_ends, its_ends), _pipe(our_ends, its_ends)
            order = {_variables.SPARE: f"{theirs.fileno()},{most_statements}"}
            request = model._replace(environment={**model.environment, **self._environment, **order})
            self.worker = Worker(request, stdin, stdout, stderr, [theirs.fileno()])
            self._our_ends = our_ends.pop_all()
        self.pid = self.worker.pid

    def changes_for(self, request: Start) -> dict[str, str] | None:
        """Return the variables that this spare needs to become that worker, or None if it cannot."""
        wanted = worker_environment(request)
        if _identity_of(request) != self._identity or wanted.keys() != self._environment.keys():
            return None
        changes = {name: value for name, value in wanted.items() if self._environment[name] != value}
        return changes if changes.keys() <= _spare.OF_AN_ATTEMPT | _spare.OF_A_PLACE else None

    def call(self, request: Start) -> None:
        self.request, self._progress = request, (-1.0, time.monotonic())
        with contextlib.suppress(OSError):  # The next read shows that it has ended.
            self.channel.sendall(json.dumps(self.changes_for(request)).encode() + b"\n")

    def read_reports(self) -> list[tuple[str, str]]:
        try:
            data = self.channel.recv(READ_SIZE)
        except OSError:
            data = b""
        if not data:
            return [(_spare.REFUSED, _spare.ENDED)]
        *lines, self._unread = (self._unread + data).split(b"\n")
        reports = [(kind, text) for kind, text in map(json.loads, lines)]
        self._temporary += [text for kind, text in reports if kind == _spare.TEMPORARY]
        return reports

    def has_stalled(self) -> bool:
        """Return whether it has done no work for a while, as when an import waits for input or fills a pipe."""
        import psutil

        with contextlib.suppress(psutil.Error):
            if (used := sum(psutil.Process(self.pid).cpu_times()[:2])) != self._progress[0]:
                self._progress = used, time.monotonic()
        return time.monotonic() - self._progress[1] > _STALL_SECONDS

    def release(self) -> None:
        """Let the script run. The caller now owns the worker and the pipes."""
        self._our_ends.pop_all()
        with self.channel, contextlib.suppress(OSError):
            self.channel.sendall(_spare.GO)

    def kill(self) -> None:
        signal_group(self.pid, signal.SIGKILL)
        self.worker.reaped(-signal.SIGKILL)
        self._our_ends.close()
        for path in self._temporary:
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                os.unlink(path)


def _pipe(readers: contextlib.ExitStack, writers: contextlib.ExitStack) -> tuple[int, int]:
    read_end, write_end = os.pipe()
    readers.callback(os.close, read_end)
    writers.callback(os.close, write_end)
    return read_end, write_end


def _identity_of(request: Start) -> object:
    """Return what must be the same for a spare and its worker, apart from the variables."""
    try:
        inode = os.stat(request.directory).st_ino
    except OSError:
        return object()
    return request.command, request.directory, inode, request.takes_input
