"""A store for PyTorch whose keys the coordinator keeps.

[Note: Private store]
A TCPStore answers every caller, so Roundel serves none. This store goes through the worker's authenticated link
instead, and its waits can be interrupted. Being written in Python has two costs. PyTorch does not keep the Python
object alive, so whoever passes one to a group must. And no thread of PyTorch's may poll it, since a C++ thread that
asks for the GIL while Python exits aborts the process.
"""

from __future__ import annotations

import datetime
import time
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from horovod._core.transport.rendezvous import Rendezvous


def private_store(rendezvous: Rendezvous | None) -> dist.Store:
    return dist.HashStore() if rendezvous is None or rendezvous.size == 1 else PrivateStore(rendezvous)


def is_private(store: dist.Store) -> bool:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return isinstance(store, PrivateStore)


def _as_text(value: str | bytes) -> str:
    return (value.encode() if isinstance(value, str) else bytes(value)).hex()


class PrivateStore(dist.Store):
    """See [Note: Private store]. Any thread may call it."""

    timeout: datetime.timedelta  # PyTorch's type stubs lack this property.

    def __init__(self, rendezvous: Rendezvous) -> None:
        super().__init__()
        self._rendezvous = rendezvous

    def set(self, key: str, value: Any) -> None:
        self._operate("set", key, _as_text(value))

    def append(self, key: str, value: Any) -> None:
        self._operate("append", key, _as_text(value))

    def compare_set(self, key: str, expected_value: Any, desired_value: Any) -> bytes:
        return bytes.fromhex(self._operate("compare_set", key, _as_text(expected_value), _as_text(desired_value)))

    def add(self, key: str, value: int) -> int:
        if (total := self._operate("add", key, value)) is None:
            raise dist.DistStoreError(f"add() needs a whole number at the key {key!r}, which holds something else.")
        return int(total)

    def delete_key(self, key: str) -> bool:
        return bool(self._operate("delete", key))

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._operate("has", key) for key in keys)

    def num_keys(self) -> int:
        return int(self._operate("count", ""))

    deleteKey, getNumKeys = delete_key, num_keys  # C++ callers, such as a PrefixStore, look for these names.

    def get(self, key: str) -> bytes:
        return self._wait_for([key], self.timeout)[0]

    def wait(self, keys: Sequence[str], timeout: datetime.timedelta | None = None) -> None:
        self._wait_for(keys, self.timeout if timeout is None else timeout)

    def clone(self) -> PrivateStore:
        """A wait on one thread holds up no other, so all may share this object."""
        return self

    def _operate(self, operation: str, key: str, *arguments: Any) -> Any:
        return self._rendezvous.operate(f"torch/{key}", operation, arguments)

    def _wait_for(self, keys: Sequence[str], timeout: datetime.timedelta) -> list[bytes]:
        start, seconds = time.monotonic(), timeout.total_seconds()

        def keep_waiting() -> None:
            self._rendezvous.keep_waiting()
            if 0 < seconds < time.monotonic() - start:  # For PyTorch, 0 means no limit.
                raise dist.DistStoreError(f"wait timeout after {seconds:g} s: no rank has set all of {list(keys)}.")

        rendezvous = self._rendezvous.waiting_with(keep_waiting)
        return [bytes.fromhex(rendezvous.get(f"torch/{key}")) for key in keys]
