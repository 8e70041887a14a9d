"""Polling for the list of available hosts, usually by running the user's discovery script."""

from __future__ import annotations

import contextlib
import os
import select
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable

from horovod._errors import ArgumentError
from horovod.runner._hosts import parse_discovered
from horovod.runner._text_files import decode

_INTERVAL_SECONDS = 1.0
_POLL_MILLISECONDS = 20
_MOST_BYTES = 1 << 20
_QUOTED_LINES = 5
# This shell runs the script beside a guard. Its input is a pipe that only the launcher holds, so the guard reads the
# end of it if the launcher is killed, and then kills the script's process group.
_GUARDED = """exec 3<&0 </dev/null
(read -r _ <&3; kill -s KILL 0) >/dev/null 2>&1 &
/bin/sh -c "$1" 3<&-
status=$?
{ kill -s KILL $!; wait $!; } 2>/dev/null
exit $status
"""


class HostPoller:
    """Calls `find` every second on a thread of its own, and passes the outcome to `on_hosts` or `on_problem`."""

    def __init__(self, find: Callable[[], dict[str, int]]) -> None:
        self._find, self._closed = find, threading.Event()

    def start(self, on_hosts: Callable[[dict[str, int]], None], on_problem: Callable[[str], None]) -> None:
        self._on_hosts, self._on_problem = on_hosts, on_problem
        self._thread = threading.Thread(target=self._watch, name="roundel-discovery", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._closed.is_set():
            try:
                self._on_hosts(self._find())
            except ArgumentError as error:
                self._on_problem(str(error))
            except Exception as error:
                self._on_problem(f"host discovery raised {error!r}")
            self._closed.wait(_INTERVAL_SECONDS)


class ScriptPoller(HostPoller):
    def __init__(self, script: str, default_slots: int, timeout: float) -> None:
        self._name, self._default_slots, self._timeout = f"the host discovery script {script}", default_slots, timeout
        # The script goes through a shell, so it may lack a #! line, or be a command with arguments.
        self._command = shlex.quote(os.path.abspath(script)) if os.path.isfile(script) else script
        self._has_listed_a_host = False
        super().__init__(self._ask_script)

    def _ask_script(self) -> dict[str, int]:
        stdout, stderr = bytearray(), bytearray()
        try:
            self._run(stdout, stderr)
            if not stdout.strip():
                # The MPI operator's script is silent until a pod runs. Later, to believe it would end every worker.
                if not self._has_listed_a_host:
                    return {}
                raise ArgumentError(f"{self._name} printed nothing; it must print a `host:slots` line for each host")
            text = decode(bytes(stdout), f"the output of {self._name}")
            hosts = parse_discovered(text, self._name, self._default_slots)
            self._has_listed_a_host = True
            return hosts
        except ArgumentError as error:
            raise ArgumentError(f"{error}{_quote('stdout', stdout)}{_quote('stderr', stderr)}") from None
        except OSError as error:
            raise ArgumentError(f"cannot run {self._name}: {error.strerror}") from None

    def _run(self, stdout: bytearray, stderr: bytearray) -> None:
        command, pipe = ["/bin/sh", "-c", _GUARDED, "sh", self._command], subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True) as process:
            assert process.stdout and process.stderr
            try:
                self._collect(process, {process.stdout.fileno(): stdout, process.stderr.fileno(): stderr})
            except ArgumentError:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise
        if process.returncode:
            fix = "; make it executable with `chmod +x`" if process.returncode == 126 else ""
            raise ArgumentError(f"{self._name} failed with status {process.returncode}{fix}")

    def _collect(self, process: subprocess.Popen[bytes], buffers: dict[int, bytearray]) -> None:
        """Read output until the script exits.

        Its pipes may never close, because it can leave a daemon that holds them.
        """
        poller, deadline = select.poll(), time.monotonic() + self._timeout
        for pipe in buffers:
            poller.register(pipe, select.POLLIN)
        while True:
            has_exited = process.poll() is not None
            readable = poller.poll(0 if has_exited else _POLL_MILLISECONDS)
            if has_exited and not readable:
                return
            for pipe, _ in readable:
                buffers[pipe] += (data := os.read(pipe, 1 << 16))
                if not data:
                    poller.unregister(pipe)
            if sum(map(len, buffers.values())) > _MOST_BYTES:
                raise ArgumentError(f"{self._name} printed more than 1 MiB; it must print the hosts once, and exit")
            if self._closed.is_set() or time.monotonic() > deadline:
                fix = "it must print the hosts and exit; if it needs longer, raise --start-timeout"
                raise ArgumentError(f"{self._name} did not finish in {self._timeout:g} s; {fix}")


def _quote(stream: str, data: bytearray) -> str:
    lines = [line for line in data.decode(errors="replace").splitlines() if line.strip()][-_QUOTED_LINES:]
    return "".join(f"\n  its {stream}: {line[:200] if line.isprintable() else repr(line[:200])}" for line in lines)
