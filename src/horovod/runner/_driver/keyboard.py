"""The launcher's standard input, which goes to rank 0, or to a worker that has stopped at a breakpoint."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable

from horovod._control import rpc
from horovod.runner._agent import READ_SIZE, Input
from horovod.runner._debugger import READ
from horovod.runner._output import Console

_STDIN = 0
_TICK_SECONDS = 0.1
# A worker that stops again this soon, as after `next`, keeps the terminal although others wait for it.
_TURN_SECONDS = 0.5


class Keyboard:
    """Reads standard input on a thread of its own. Its methods are safe from any thread."""

    def __init__(self, console: Console, while_debugging: Callable[[], None]) -> None:
        self._console, self._while_debugging = console, while_debugging
        self._is_terminal = os.isatty(_STDIN)
        self._typed = b""  # what has been read, and not yet passed on
        self._has_ended = False
        self._reader: int | None = None  # the worker whose standard input this is
        self._requests: list[tuple[int, Callable[[Input], None]]] = []
        self._stops: list[tuple[int, rpc.Link]] = []  # the workers at a breakpoint, in order of arrival
        self._turn = -1, 0.0  # the worker that was debugged last, and until when it goes first
        self._is_closed = False
        self._wakeups, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._thread = threading.Thread(target=self._run, name="roundel-keyboard", daemon=True)
        self._thread.start()

    @property
    def is_debugging(self) -> bool:
        return bool(self._stops) or time.monotonic() < self._turn[1]

    def request(self, worker: int, send: Callable[[Input], None]) -> None:
        """Pass the next piece of input to `send`, once there is one."""
        self._reader = worker
        self._requests[:] = [(worker, send)]  # An earlier request is from a worker that has gone.
        self._wake()

    def admit(self, link: rpc.Link, handoff: rpc.Message) -> None:
        """Take the link of a worker that has stopped at a breakpoint."""
        self._stops.append((handoff["worker"], link))
        self._wake()

    def close(self) -> None:
        self._is_closed = True
        self._wake()
        for _, link in list(self._stops):
            with contextlib.suppress(OSError):
                link.socket.shutdown(socket.SHUT_RDWR)
        self._thread.join(1.0)  # It can be stuck in a read, if another process took the input first.
        for _, link in list(self._stops):
            link.close()
        self._wakeups.close()
        self._waker.close()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):
            self._waker.send(b"!")

    def _run(self) -> None:
        # A read from a terminal in the background then fails, where it would suspend the whole launcher.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
        while not self._is_closed:
            if stop := self._next_stop():
                # The link ends when the worker goes on.
                with contextlib.closing(stop[1]), contextlib.suppress(OSError):
                    self._debug(*stop)
                self._turn = stop[0], time.monotonic() + _TURN_SECONDS
                self._stops.remove(stop)
            elif self._stops or (self._is_terminal and self.is_debugging):
                self._wait(wants_input=False)
            elif self._requests and (self._typed or self._has_ended):
                worker, send = self._requests.pop()
                send(Input(worker, self._typed))
                self._typed = b""
            else:
                self._wait(wants_input=bool(self._requests))
                if self._reader is not None and not self._has_ended and self._is_in_foreground():
                    self._console.show_prompt(self._reader)

    def _next_stop(self) -> tuple[int, rpc.Link] | None:
        worker, until = self._turn
        return next((stop for stop in self._stops if stop[0] == worker or time.monotonic() >= until), None)

    def _debug(self, worker: int, link: rpc.Link) -> None:
        link.send_blob()  # It is this worker's turn.
        while True:
            message = bytes(link.receive_blob())
            self._console.write_debugger(worker, message[1:])
            if message[:1] == READ:
                while b"\n" not in self._typed and not self._has_ended:
                    if self._is_closed or self._wait(wants_input=True, link=link):
                        return
                line, newline, self._typed = self._typed.partition(b"\n")
                self._console.end_prompt(worker, self._is_terminal)
                link.send_blob(line + newline)
                self._has_ended &= not self._is_terminal  # Ctrl-D answers one prompt.

    def _wait(self, wants_input: bool, link: rpc.Link | None = None) -> bool:
        """Wait briefly, and keep any input that arrives. Return whether the link has ended."""
        if self.is_debugging:
            self._while_debugging()
        watched = [self._wakeups.fileno(), *([link.socket.fileno()] if link else [])]
        if wants_input and self._is_in_foreground():
            watched.append(_STDIN)
        poller = select.poll()
        for descriptor in watched:
            poller.register(descriptor, select.POLLIN)
        is_idle = self._has_ended and not self.is_debugging and not self._stops
        ready = dict(poller.poll(None if is_idle else _TICK_SECONDS * 1000))
        if watched[0] in ready:
            self._wakeups.recv(READ_SIZE)
        if _STDIN in ready:
            self._read()
        return link is not None and watched[1] in ready

    def _read(self) -> None:
        try:
            data = os.read(_STDIN, READ_SIZE)
        except OSError as error:
            if error.errno == errno.EAGAIN or not self._is_in_foreground():
                return
            data = b""
        self._typed += data
        self._has_ended = not data
        if self._is_terminal and data.endswith(b"\n") and not self._stops and self._reader is not None:
            self._console.end_prompt(self._reader, is_typed=True)

    def _is_in_foreground(self) -> bool:
        try:
            return not self._is_terminal or os.tcgetpgrp(_STDIN) == os.getpgrp()
        except OSError:  # It is not this process's controlling terminal, so job control does not apply.
            return True
