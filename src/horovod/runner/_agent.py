"""The process that owns a job's workers on one host: `python -m horovod.runner._agent JOB`.

It takes orders on stdin and reports on stdout. When stdin ends or heartbeats stop, so does the job on this host.
It runs as two processes, a keeper and the agent proper, so that either cleans up when the other is killed.
"""

from __future__ import annotations

import contextlib
import functools
import os
import selectors
import signal
import sys

from horovod.runner import _process_tree, _resources
from horovod.runner._protocol import READ_SIZE, Check, Exited, Frozen, Output, Probe, Ready, Signal, Start, Stop
from horovod.runner._uplink import Uplink
from horovod.runner._worker import Worker, explain_start_failure

_STREAMS = ("stdout", "stderr")
_LARGEST_PIPE_BYTES = 1 << 20


class Agent:
    """A loop on one thread, which makes it safe to run Python between fork and exec."""

    def __init__(self, keeper_lifeline: int) -> None:
        self._workers: dict[int, Worker] = {}
        self._pipes: dict[int, tuple[int, str]] = {}
        self._uplink = Uplink()
        self._serving = True
        self._selector = selectors.DefaultSelector()
        self._wakeups = _wake_on_child_exit()
        self._selector.register(Uplink.ORDERS, selectors.EVENT_READ, self._uplink.listen)
        self._selector.register(self._wakeups, selectors.EVENT_READ, self._reap)
        self._selector.register(keeper_lifeline, selectors.EVENT_READ, self._stop)

    def serve(self) -> None:
        try:
            ssh = os.environ.get("SSH_CONNECTION", "")
            self._uplink.send(Ready(_resources.machine_name(), _resources.usable_cores(), _resources.free_port(), ssh))
            while self._serving and self._uplink.is_up:
                for key, _ in self._selector.select(0 if self._uplink.orders else self._uplink.patience):
                    key.data()
                self._uplink.keep_alive()
                self._obey()
        finally:
            _process_tree.end_descendants()
        for pipe in list(self._pipes):
            self._drain(pipe)

    def _stop(self) -> None:
        self._serving = False

    def _obey(self) -> None:
        while self._uplink.orders:
            order = self._uplink.orders.popleft()
            if isinstance(order, Start):
                self._start(order)
            elif isinstance(order, Signal) and order.worker in self._workers:
                self._workers[order.worker].send_signal(signal.Signals[order.name])
                self._report_exits()
            elif isinstance(order, Probe) and _process_tree.is_stopped_descendant(order.pid):
                self._uplink.send(Frozen(order.worker, order.seconds))
            elif isinstance(order, Check):
                from horovod.runner._network import run_check  # a job on one host starts quicker without it

                self._uplink.send(run_check(order))
            elif isinstance(order, Stop):
                self._stop()

    def _start(self, request: Start) -> None:
        with contextlib.ExitStack() as write_ends:
            try:
                stdout, stderr = (self._open_pipe(request.worker, stream, write_ends) for stream in _STREAMS)
                self._workers[request.worker] = Worker(request, stdout, stderr)
            except OSError as error:
                self._uplink.send(explain_start_failure(request, error))

    def _open_pipe(self, worker: int, stream: str, write_ends: contextlib.ExitStack) -> int:
        read_end, write_end = os.pipe()
        write_ends.callback(os.close, write_end)
        os.set_blocking(read_end, False)
        self._pipes[read_end] = (worker, stream)
        self._selector.register(read_end, selectors.EVENT_READ, functools.partial(self._forward, read_end))
        return write_end

    def _forward(self, pipe: int) -> int:
        """Send on what is waiting in a pipe, and return its length."""
        if pipe not in self._pipes:
            return 0
        try:
            data = os.read(pipe, READ_SIZE)
        except BlockingIOError:
            return 0
        if data:
            self._uplink.send(Output(*self._pipes[pipe], data))
        else:
            self._selector.unregister(pipe)
            del self._pipes[pipe]
            os.close(pipe)
        return len(data)

    def _drain(self, pipe: int) -> None:
        # Bounded, because a grandchild may hold the pipe and write for ever.
        remaining = _LARGEST_PIPE_BYTES
        while remaining > 0 and (forwarded := self._forward(pipe)):
            remaining -= forwarded

    def _reap(self) -> None:
        os.read(self._wakeups, READ_SIZE)
        ended = _process_tree.reap()
        for worker in self._workers.values():
            if worker.pid in ended:
                worker.reaped(ended[worker.pid])
        self._report_exits()

    def _report_exits(self) -> None:
        for number, worker in list(self._workers.items()):
            status = worker.final_status()
            if status is not None:
                del self._workers[number]
                for pipe in [pipe for pipe, (owner, _) in self._pipes.items() if owner == number]:
                    self._drain(pipe)
                self._uplink.send(Exited(number, status))


def _wake_on_child_exit() -> int:
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, _do_nothing)
    return read_end


def _do_nothing(*_: object) -> None:
    """A signal handler. Unlike SIG_IGN, it is not inherited by the workers."""


def main(job: str) -> None:
    # A scheduler signals every process of a job. The agent stays, so that the workers have time to save.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _do_nothing)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _process_tree.adopt_orphans()
    lifeline, held_by_keeper = os.pipe()
    try:
        if agent := os.fork():
            status = os.waitstatus_to_exitcode(os.waitpid(agent, 0)[1])
            _process_tree.end_descendants()
            sys.exit(status if status >= 0 else 128 - status)
        os.close(held_by_keeper)
        _process_tree.adopt_orphans()
        Agent(lifeline).serve()
    finally:
        _resources.sweep_shared_memory(job)


if __name__ == "__main__":
    main(sys.argv[1])
