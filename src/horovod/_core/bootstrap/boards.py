"""The places where rank 0 posts how to reach its coordinator. See [Note: Passing the secret].

A board holds one text, which is never secret, and none of its calls waits for another rank.
"""

from __future__ import annotations

import abc
import contextlib
import datetime
import errno
import socket
from collections.abc import Sequence

import torch.distributed as dist

from horovod._control import EventLoop
from horovod._control.rpc import every_address, listen
from horovod._core.bootstrap.private_files import PrivateFile
from horovod._errors import ArgumentError

_TEXT_KEY, _LOCKED_OUT_KEY = "roundel/connect_info", "roundel/locked_out"
_GREETING = b"Roundel "
_LONGEST_LINE = 2**16
_CONNECT_SECONDS = 5.0
_GREETING_SECONDS = 1.0
_FIRST_HOST = "which must be rank 0's host"


class Board(abc.ABC):
    @abc.abstractmethod
    def put(self, text: str) -> None:
        """Raises ArgumentError if that cannot be done."""

    @abc.abstractmethod
    def get(self) -> str:
        """Return the text. While there is none, raise a LookupError that says where it was looked for."""

    @abc.abstractmethod
    def clear(self) -> None: ...

    def report_locked_out(self, report: str) -> None:  # noqa: B027 (Whoever can read a private file needs no report.)
        """Tell rank 0, if it can still be reached, that a rank has no way to the secret."""

    def locked_out(self) -> str:
        """On rank 0, return the latest such report, or an empty text. Anyone may have written it."""
        return ""


class FileBoard(Board):
    def __init__(self, folders: Sequence[str], job: str, advice: str) -> None:
        self._file, self._advice = PrivateFile(folders, job), advice

    def put(self, text: str) -> None:
        try:
            self._file.write(text)
        except OSError as error:
            raise ArgumentError(f"rank 0 {error}; {self._advice}.") from None

    def get(self) -> str:
        if (text := self._file.read()) is None:
            raise LookupError(f"there is no {' or '.join(self._file.paths)}; {self._advice}")
        return text

    def clear(self) -> None:
        self._file.remove()


class StoreBoard(Board):
    """A key in a TCPStore that torchrun or the script serves."""

    def __init__(self, host: str, port: int) -> None:
        self._host, self._port = host, port
        self._store: dist.Store | None = None

    @property
    def is_connected(self) -> bool:
        return self._store is not None

    def _connect(self) -> dist.Store:
        if self._store is None:
            # Probe the port first, because PyTorch's own retries print warnings and ignore Ctrl-C.
            socket.create_connection((self._host, self._port), _CONNECT_SECONDS).close()
            self._store = dist.TCPStore(self._host, self._port, timeout=datetime.timedelta(seconds=_CONNECT_SECONDS))
        return self._store

    def _read(self, key: str) -> str:
        store = self._connect()
        return store.get(key).decode(errors="replace") if store.check([key]) else ""

    def put(self, text: str) -> None:
        try:
            self._connect().set(_TEXT_KEY, text)
        except (OSError, RuntimeError) as error:
            raise ArgumentError(
                f"rank 0 cannot use {self._host}:{self._port} ({str(error).splitlines()[0]}). "
                "Set MASTER_ADDR to its host, and MASTER_PORT to a free port."
            ) from None

    def get(self) -> str:
        place = f"the store at {self._host}:{self._port}"
        try:
            if text := self._read(_TEXT_KEY):
                return text
        except (OSError, RuntimeError) as error:
            self._store = None
            raise LookupError(f"{place}, {_FIRST_HOST}, does not answer: {error}") from None
        raise LookupError(f"it has written nothing to {place}")

    def _set_if_served(self, key: str, text: str) -> None:
        if self._store is not None:
            with contextlib.suppress(RuntimeError):  # torchrun's agent may have exited.
                self._store.set(key, text)

    def clear(self) -> None:
        self._set_if_served(_TEXT_KEY, "")
        self._store = None

    def report_locked_out(self, report: str) -> None:
        self._set_if_served(_LOCKED_OUT_KEY, report)

    def locked_out(self) -> str:
        with contextlib.suppress(OSError, RuntimeError):
            return self._read(_LOCKED_OUT_KEY) if self.is_connected else ""
        return ""


class PortBoard(Board):
    """A port at which rank 0 greets each caller with the text. Unlike a store, it keeps nothing for anyone to read.

    If the script has called init_process_group() first, PyTorch's store has the port, and the text goes there.
    """

    def __init__(self, host: str, port: int) -> None:
        self._host, self._port = host, port
        self._scripts_store = StoreBoard(host, port)
        self._greeter: _Greeter | None = None

    def put(self, text: str) -> None:
        try:
            self._greeter = _Greeter(self._port, _GREETING + text.encode() + b"\n")
        except OSError as error:
            try:
                is_store = error.errno == errno.EADDRINUSE and self._read_greeting() is None
            except OSError:
                is_store = False
            if not is_store:
                raise ArgumentError(
                    f"rank 0 cannot listen at port {self._port} ({error.strerror}). Set MASTER_PORT to a free port."
                ) from None
            self._scripts_store.put(text)

    def get(self) -> str:
        try:
            text = None if self._scripts_store.is_connected else self._read_greeting()
        except OSError as error:
            raise LookupError(f"{self._host}:{self._port}, {_FIRST_HOST}, does not answer: {error}") from None
        return self._scripts_store.get() if text is None else text

    def _read_greeting(self, answer: bytes = b"") -> str | None:
        """Return None if the server waits for its caller to speak first, as a store does."""
        with socket.create_connection((self._host, self._port), _CONNECT_SECONDS) as connection:
            connection.sendall(answer)
            connection.settimeout(_GREETING_SECONDS)
            try:
                with connection.makefile("rb") as stream:
                    line = stream.readline(_LONGEST_LINE)
            except TimeoutError:
                return None
        if not (line.startswith(_GREETING) and line.endswith(b"\n")):
            raise ConnectionError("another program has that port")
        return line.removeprefix(_GREETING).decode(errors="replace")

    def clear(self) -> None:
        if self._greeter:
            self._greeter.close()
        self._greeter = None
        self._scripts_store.clear()

    def report_locked_out(self, report: str) -> None:
        if self._scripts_store.is_connected:
            self._scripts_store.report_locked_out(report)
        else:
            with contextlib.suppress(OSError):
                self._read_greeting(report.encode())

    def locked_out(self) -> str:
        return self._greeter.answer if self._greeter else self._scripts_store.locked_out()


class _Greeter:
    """Sends one line to each caller, and keeps the latest answer. No caller can hold it up."""

    def __init__(self, port: int, line: bytes) -> None:
        self._listener, self._line = listen(every_address(), port), line
        self._callers: set[socket.socket] = set()
        self.answer = ""
        self._loop = EventLoop()
        self._loop.add_reader(self._listener, self._greet)
        self._loop.start_thread("roundel-greeter")

    def _greet(self) -> None:
        with contextlib.suppress(OSError):
            caller = self._listener.accept()[0]
            caller.setblocking(False)
            self._callers.add(caller)
            self._loop.add_reader(caller, lambda: self._hear(caller))
            self._loop.call_later(_CONNECT_SECONDS, lambda: self._hear(caller))
            caller.send(self._line)

    def _hear(self, caller: socket.socket) -> None:
        if caller in self._callers:
            self._callers.remove(caller)
            self._loop.remove_reader(caller)
            with caller, contextlib.suppress(OSError):
                self.answer = caller.recv(_LONGEST_LINE).decode(errors="replace") or self.answer

    def close(self) -> None:
        self._loop.close()
        for connection in (self._listener, *self._callers):
            connection.close()
