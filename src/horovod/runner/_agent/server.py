"""The agent's main loop, which owns a job's workers on one host.

It reads requests from stdin and writes reports to stdout. When stdin closes or heartbeats stop, it ends the job on this
host. It runs as two processes, a guard and its child, so that either can clean up if the other is killed.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import select
import signal
import subprocess
import sys
import time
from collections import deque
from typing import TYPE_CHECKING

from horovod._control import EventLoop, Timer, usable_cores
from horovod.runner._agent import process_tree, protocol, resources
from horovod.runner._agent.input_pipe import InputPipe
from horovod.runner._agent.recipients import WARNING_SIGNALS
from horovod.runner._agent.worker import Worker, explain_start_failure

if TYPE_CHECKING:
    from horovod.runner._agent.spare import Spare
    from horovod.runner._agent.spare_pool import SparePool

_STREAMS = ("stdout", "stderr")
_LARGEST_PIPE_BYTES = 1 << 20


class LauncherConnection:
    """The agent's stdin and stdout.

    It keeps reading while a write is blocked, to tell a slow launcher from a lost one.
    """

    STDIN, STDOUT = 0, 1

    def __init__(self) -> None:
        self.requests: deque[protocol.AgentMessage] = deque()
        self.is_connected = True
        # The longest wait between calls of keep_alive(). It is None until the first heartbeat arrives.
        self.poll_interval: float | None = None
        self._decoder = protocol.MessageDecoder()
        self._heard_at = self._sent_at = time.monotonic()
        for descriptor in (self.STDIN, self.STDOUT):
            os.set_blocking(descriptor, False)

    def receive(self) -> None:
        """Queue the requests that have arrived, and disconnect if the launcher is gone or silent."""
        try:
            data = os.read(self.STDIN, protocol.READ_SIZE)
        except BlockingIOError:
            if self.poll_interval and time.monotonic() - self._heard_at > protocol.SILENCE_SECONDS:
                self.is_connected = False
            return
        except ConnectionError:
            data = b""
        self._heard_at = time.monotonic()
        self.is_connected &= bool(data)
        for request in self._decoder.feed(data):
            if isinstance(request, protocol.Heartbeat):
                self.poll_interval = protocol.HEARTBEAT_SECONDS / 2
            else:
                self.requests.append(request)

    def keep_alive(self) -> None:
        if self.poll_interval:
            self.receive()
            if time.monotonic() - self._sent_at > protocol.HEARTBEAT_SECONDS:
                self.send(protocol.Heartbeat())

    def send(self, message: protocol.AgentMessage) -> None:
        unsent = memoryview(protocol.encode_message(message))
        while unsent and self.is_connected:
            try:
                unsent = unsent[os.write(self.STDOUT, unsent) :]
            except BlockingIOError:
                select.select([self.STDIN], [self.STDOUT], [], self.poll_interval)
                self.receive()
            except ConnectionError:
                self.is_connected = False
        self._sent_at = time.monotonic()


class SharedJobId:
    """The id of the job's present attempt, in memory that the agent shares with its guard."""

    _BYTES = 256

    def __init__(self, job: str) -> None:
        self._memory = mmap.mmap(-1, self._BYTES)
        self.set(job)

    def set(self, job: str) -> None:
        self._memory[:] = job.encode().ljust(self._BYTES)

    def get(self) -> str:
        return self._memory[:].decode().rstrip()


class Agent:
    """Starts, signals and reaps workers. It has one thread, so it is safe to run Python between fork and exec."""

    def __init__(self, guard_pipe: int, job: SharedJobId) -> None:
        self._job = job
        self._spares: SparePool | None = None
        self._standby: Timer | None = None  # It is set between two attempts, and ends the agent if no other comes.
        self._workers: dict[int, Worker] = {}
        self._pipes: dict[int, tuple[int, str]] = {}
        self._inputs: dict[int, InputPipe] = {}
        self._launcher = LauncherConnection()
        self._serving = True
        self._loop = EventLoop()
        self._wakeups = _wake_on_child_exit()
        self._loop.add_reader(LauncherConnection.STDIN, self._launcher.receive)
        self._loop.add_reader(self._wakeups, self._reap)
        self._loop.add_reader(guard_pipe, self._stop)

    def serve(self) -> None:
        try:
            self._announce()
            while self._serving and self._launcher.is_connected:
                self._loop.run_once(0 if self._launcher.requests else self._launcher.poll_interval)
                self._launcher.keep_alive()
                self._handle_requests()
        finally:
            if self._spares:
                self._spares.close()
            process_tree.end_descendants()
        for pipe in list(self._pipes):
            self._drain(pipe)

    def _announce(self) -> None:
        ssh = os.environ.get("SSH_CONNECTION", "")
        self._launcher.send(protocol.AgentReady(resources.machine_name(), usable_cores(), resources.free_port(), ssh))

    def _stand_by(self) -> None:
        """End the attempt as an exit would, but keep the spares."""
        if self._spares:
            self._spares.end_attempt()
        process_tree.end_descendants(self._spares.groups if self._spares else ())
        for pipe in list(self._pipes):
            self._drain(pipe)
        for pipe in list(self._pipes):
            self._close_pipe(pipe)
        while self._inputs:
            self._inputs.popitem()[1].close()
        self._workers.clear()
        resources.sweep_shared_memory(self._job.get())
        self._launcher.send(protocol.StandingBy())
        self._launcher.poll_interval = None
        self._standby = self._loop.call_later(protocol.STANDBY_SECONDS, self._stop)

    def _resume(self, job: str) -> None:
        if self._standby:
            self._standby.cancel()
        self._standby = None
        self._job.set(job)
        self._announce()

    def _keep_spares(self, order: protocol.KeepSpares) -> None:
        from horovod.runner._agent.spare_pool import SparePool  # Most jobs have none, and start faster without this.

        self._spares = self._spares or SparePool(self._loop, self._adopt, self._start, self._tell)
        self._spares.keep(order, [worker.request for worker in self._workers.values()])

    def _tell(self, text: str) -> None:
        if self._standby is None:
            self._launcher.send(protocol.SpareNews(text))

    def _stop(self) -> None:
        self._serving = False

    def _handle_requests(self) -> None:
        while self._launcher.requests:
            request = self._launcher.requests.popleft()
            if isinstance(request, protocol.Start):
                if not (self._spares and self._spares.call(request)):
                    self._start(request)
            elif isinstance(request, protocol.Signal):
                self._signal(request.worker, signal.Signals[request.name])
            elif isinstance(request, protocol.Input) and request.worker in self._inputs:
                self._inputs[request.worker].feed(request.payload)
            elif isinstance(request, protocol.Probe) and process_tree.is_stopped_descendant(request.pid):
                self._launcher.send(protocol.Frozen(request.worker, request.seconds))
            elif isinstance(request, protocol.PreflightRequest):
                # A job on one host has no preflight, and starts faster without this import.
                from horovod.runner._agent.preflight import run_preflight

                self._launcher.send(run_preflight(request))
            elif isinstance(request, protocol.KeepSpares):
                self._keep_spares(request)
            elif isinstance(request, protocol.Resume):
                self._resume(request.job)
            elif isinstance(request, protocol.Stop) and request.stands_by:
                self._stand_by()
            elif isinstance(request, protocol.Stop):
                self._stop()

    def _signal(self, worker: int, number: int) -> None:
        if self._spares:
            self._spares.stop_waiting_for(worker)
        if worker in self._workers:
            self._workers[worker].send_signal(number)
            self._report_exits()

    def _adopt(self, request: protocol.Start, spare: Spare) -> None:
        self._workers[request.worker], spare.worker.request = spare.worker, request
        if spare.input is not None:
            self._feed_pipe(spare.input, request.worker)
        for stream, pipe in zip(_STREAMS, (spare.stdout, spare.stderr), strict=True):
            self._follow_pipe(pipe, request.worker, stream)

    def _start(self, request: protocol.Start) -> None:
        with contextlib.ExitStack() as workers_ends:
            try:
                stdin = self._open_input(request.worker, workers_ends) if request.takes_input else subprocess.DEVNULL
                stdout, stderr = (self._open_pipe(request.worker, stream, workers_ends) for stream in _STREAMS)
                self._workers[request.worker] = Worker(request, stdin, stdout, stderr)
            except OSError as error:
                self._launcher.send(explain_start_failure(request, error))

    def _open_input(self, worker: int, workers_ends: contextlib.ExitStack) -> int:
        read_end, write_end = os.pipe()
        workers_ends.callback(os.close, read_end)
        self._feed_pipe(write_end, worker)
        return read_end

    def _feed_pipe(self, write_end: int, worker: int) -> None:
        ask = functools.partial(self._launcher.send, protocol.InputWanted(worker))
        self._inputs[worker] = InputPipe(write_end, self._loop, ask)
        ask()

    def _open_pipe(self, worker: int, stream: str, workers_ends: contextlib.ExitStack) -> int:
        read_end, write_end = os.pipe()
        workers_ends.callback(os.close, write_end)
        self._follow_pipe(read_end, worker, stream)
        return write_end

    def _follow_pipe(self, read_end: int, worker: int, stream: str) -> None:
        os.set_blocking(read_end, False)
        self._pipes[read_end] = (worker, stream)
        self._loop.add_reader(read_end, functools.partial(self._forward, read_end))

    def _close_pipe(self, pipe: int) -> None:
        self._loop.remove_reader(pipe)
        del self._pipes[pipe]
        os.close(pipe)

    def _forward(self, pipe: int) -> int:
        """Send the output that is waiting in a pipe to the launcher, and return its length."""
        if pipe not in self._pipes:
            return 0
        try:
            data = os.read(pipe, protocol.READ_SIZE)
        except BlockingIOError:
            return 0
        if data:
            self._launcher.send(protocol.Output(*self._pipes[pipe], data))
        else:
            self._close_pipe(pipe)
        return len(data)

    def _drain(self, pipe: int) -> None:
        # The amount is limited, because a grandchild may hold the pipe open and write for ever.
        remaining = _LARGEST_PIPE_BYTES
        while remaining > 0 and (forwarded := self._forward(pipe)):
            remaining -= forwarded

    def _reap(self) -> None:
        os.read(self._wakeups, protocol.READ_SIZE)
        ended = process_tree.reap()
        for worker in self._workers.values():
            if worker.pid in ended:
                worker.reaped(ended[worker.pid])
        if self._spares:
            self._spares.reaped(ended)
        self._report_exits()

    def _report_exits(self) -> None:
        for number, worker in list(self._workers.items()):
            status = worker.final_status()
            if status is not None:
                del self._workers[number]
                if number in self._inputs:
                    self._inputs.pop(number).close()
                for pipe in [pipe for pipe, (owner, _) in self._pipes.items() if owner == number]:
                    self._drain(pipe)
                self._launcher.send(protocol.Exited(number, status))


def _wake_on_child_exit() -> int:
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, _do_nothing)
    return read_end


def _do_nothing(*_: object) -> None:
    """A signal handler. Unlike SIG_IGN, it is not inherited by the workers."""


def run_agent(job: str) -> None:
    # A scheduler signals every process of a job. The agent ignores that, so that the workers have time to save.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, *WARNING_SIGNALS):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _do_nothing)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    process_tree.adopt_orphans()
    attempt = SharedJobId(job)
    guard_pipe, held_by_guard = os.pipe()
    try:
        if agent := os.fork():
            status = os.waitstatus_to_exitcode(os.waitpid(agent, 0)[1])
            process_tree.end_descendants()
            sys.exit(status if status >= 0 else 128 - status)
        os.close(held_by_guard)
        process_tree.adopt_orphans()
        Agent(guard_pipe, attempt).serve()
    finally:
        resources.sweep_shared_memory(attempt.get())
