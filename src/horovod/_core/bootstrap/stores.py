"""The stores through which ranks meet.

A BootstrapStore holds one text, rank 0's ConnectInfo, and none of its calls waits for another rank. Once the ranks have
reached the coordinator, they use the CoordinatorStore for everything else.
"""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import os
import socket
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch.distributed as dist

from horovod._control.rpc import Client
from horovod._core.transport import Store
from horovod._errors import ArgumentError

_STORE_KEY = "roundel/connect_info"
_STORE_SECONDS = 5


class BootstrapStore(Protocol):
    def put(self, text: str) -> None: ...

    def get(self) -> str:
        """Return the text. While there is none, raise a LookupError that says where it was looked for."""

    def clear(self) -> None: ...


class FileStore:
    """A file that only this user can read, in each of `folders`. It is enough that the ranks share one."""

    def __init__(self, folders: Sequence[str], job: str, advice: str) -> None:
        name = f".roundel-{os.getuid()}-{hashlib.sha256(job.encode()).hexdigest()[:24]}"
        self._paths, self._advice = [os.path.join(folder, name) for folder in dict.fromkeys(folders)], advice

    def put(self, text: str) -> None:
        failures = []
        for path in self._paths:
            try:
                with tempfile.TemporaryDirectory(prefix=".roundel-", dir=os.path.dirname(path)) as drafts:
                    descriptor, draft = tempfile.mkstemp(dir=drafts)
                    with open(descriptor, "w") as file:
                        file.write(text)
                    os.replace(draft, path)
            except OSError as error:
                failures.append(f"{path} ({error.strerror})")
        if len(failures) == len(self._paths):
            raise ArgumentError(f"rank 0 cannot write {' or '.join(failures)}; {self._advice}.")

    def get(self) -> str:
        for path in self._paths:
            with contextlib.suppress(OSError):
                # This makes NFS forget that the file was missing.
                os.close(os.open(os.path.dirname(path), os.O_RDONLY))
                with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
                    if os.fstat(file.fileno()).st_uid == os.getuid():
                        return file.read()
        raise LookupError(f"there is no {' or '.join(self._paths)}; {self._advice}")

    def clear(self) -> None:
        for path in self._paths:
            with contextlib.suppress(OSError):
                os.unlink(path)


class TcpStore:
    """A key in a PyTorch TCPStore. Rank 0 serves it, unless torchrun's agent does."""

    def __init__(self, host: str, port: int, is_served: bool = False) -> None:
        self._host, self._port, self._is_served = host, port, is_served
        self._store: dist.Store | None = None

    def _open(self, serve: bool) -> dist.Store:
        # A multi-tenant server is shared with the user's init_process_group(), whichever comes first.
        timeout = datetime.timedelta(seconds=_STORE_SECONDS)
        host = "localhost" if serve else self._host
        return dist.TCPStore(host, self._port, None, serve, timeout, wait_for_workers=False, multi_tenant=True)

    def put(self, text: str) -> None:
        try:
            self._store = self._open(serve=not self._is_served)
            self._store.set(_STORE_KEY, text)
        except RuntimeError as error:
            raise ArgumentError(
                f"rank 0 cannot open a store at {self._host}:{self._port} ({str(error).splitlines()[0]}). "
                "Set MASTER_ADDR to its host, and MASTER_PORT to a free port."
            ) from None

    def get(self) -> str:
        place = f"the store at {self._host}:{self._port}"
        try:
            if self._store is None:
                # Probe the port first, because PyTorch's own retries print warnings and ignore Ctrl-C.
                socket.create_connection((self._host, self._port), _STORE_SECONDS).close()
                self._store = self._open(serve=False)
            if self._store.check([_STORE_KEY]) and (text := self._store.get(_STORE_KEY)):
                return text.decode()
        except (OSError, RuntimeError) as error:
            self._store = None
            raise LookupError(f"{place}, which must be rank 0's host, does not answer: {error}") from None
        raise LookupError(f"it has written nothing to {place}")

    def clear(self) -> None:
        if self._store is not None:
            with contextlib.suppress(RuntimeError):  # torchrun's agent may have exited.
                self._store.set(_STORE_KEY, "")


class CoordinatorStore(Store):
    """The coordinator's key-value store, through which the transports of each process set connect."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.worker, self.address = client.worker, client.address
        self.job, self.secret = client.credentials.job, client.credentials.secret

    def set(self, key: str, value: Any) -> None:
        self._client.tell("post", key=key, value=value)

    def get(self, key: str, keep_waiting: Callable[[], None]) -> Any:
        return self._client.ask("read", keep_waiting, key=key)

    def gather(self, key: str, workers: Sequence[int], value: Any, keep_waiting: Callable[[], None]) -> list[Any]:
        return list(self._client.ask("gather", keep_waiting, key=key, workers=list(workers), value=value))
