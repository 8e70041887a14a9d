"""One worker process, as its agent sees it."""

from __future__ import annotations

import errno
import functools
import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Sequence
from typing import TYPE_CHECKING

from horovod.runner._agent.process_tree import die_with, is_alive, members_of, signal_each, signal_group
from horovod.runner._agent.protocol import Start, StartFailed
from horovod.runner._agent.recipients import WARNING_SIGNALS, choose_recipients

if TYPE_CHECKING:
    import psutil

_NOT_EXECUTABLE = 126
_NOT_FOUND = 127


class Worker:
    """A worker process. It leads a new session, and has the given descriptors."""

    def __init__(self, request: Start, stdin: int, stdout: int, stderr: int, others: Sequence[int] = ()) -> None:
        self.request = request
        self._recipients: list[psutil.Process] = []  # the processes that were asked to end
        self._signals_sent: set[int] = set()
        self._process = subprocess.Popen(
            request.command,
            cwd=request.directory,
            env=worker_environment(request),
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            pass_fds=others,
            start_new_session=True,
            preexec_fn=functools.partial(die_with, os.getpid()),
        )
        self.pid = self._process.pid

    def send_signal(self, number: int) -> None:
        if number in WARNING_SIGNALS:
            signal_each(choose_recipients(self.pid, number), number)
            return
        self._signals_sent.add(number)
        if number == signal.SIGKILL:
            self._recipients = []
            signal_group(self.pid, number)
        elif number == signal.SIGINT:  # Ctrl-C reaches every process, as it does in a terminal.
            signal_group(self.pid, number)
            self._recipients += members_of(self.pid)
        else:
            recipients = choose_recipients(self.pid, number)
            self._recipients += recipients
            signal_each(recipients, number)
        signal_group(self.pid, signal.SIGCONT)  # A stopped process would not see the signal.

    def reaped(self, status: int) -> None:
        self._process.returncode = status

    def final_status(self) -> int | None:
        """Return the exit code, or minus the fatal signal, or None if the worker is not done yet.

        If the worker has failed, this also kills the rest of its process group.
        """
        status: int | None = self._process.returncode
        if not status:
            return status
        # A wrapper script dies from a forwarded signal at once, while the program under it may still be saving.
        if -status in self._signals_sent and any(map(is_alive, self._recipients)):
            return None
        signal_group(self.pid, signal.SIGKILL)
        return status


def worker_environment(request: Start) -> dict[str, str]:
    """Return this process's environment, with the request's variables and defaults applied."""
    environment = {name: text for name, text in {**os.environ, **request.environment}.items() if text is not None}
    return environment | {name: value for name, value in request.defaults.items() if not environment.get(name)}


def explain_start_failure(request: Start, error: OSError) -> StartFailed:
    """Name the cause and the fix, with the exit code that a shell would give."""
    program = request.command[0]
    path = os.path.join(request.directory, program)
    search_path = request.environment.get("PATH")
    quoted = shlex.quote(program)
    if not os.path.isdir(request.directory):
        reason = f"the working directory {request.directory} does not exist; start from one that does"
    elif error.errno == errno.ENOEXEC:
        reason = "it is not a program and has no #! line; add one, or put its interpreter before it"
    elif error.errno == errno.EACCES and os.path.isdir(path):
        reason = "it is a directory; name the program to run"
    elif error.errno == errno.EACCES:
        reason = f"it is not executable; run `chmod +x {quoted}`, or put its interpreter before it"
    elif error.errno == errno.EMFILE:
        reason = "too many open files, as each worker takes two; raise the limit with `ulimit -n`"
    elif error.errno != errno.ENOENT:
        reason = os.strerror(error.errno) if error.errno else str(error)
    elif shutil.which(path if os.sep in program else program, path=search_path):
        reason = "the interpreter on its #! line was not found; check that line, and that it has no Windows line ending"
    elif os.path.isfile(path):
        fix = f"python {quoted}" if program.endswith(".py") else f"./{quoted}"
        reason = f"command not found on PATH; to run the file in this directory, write `{fix}`"
    elif " " in program:
        reason = "command not found; no shell reads the command, so remove the quotes around it, or use `sh -c`"
    elif "=" in program:
        reason = f"command not found; to set a variable, put {quoted} before `horovodrun`"
    else:
        reason = "command not found; check its spelling and PATH, or give its full path"
    return StartFailed(request.worker, reason, _NOT_FOUND if error.errno == errno.ENOENT else _NOT_EXECUTABLE)
