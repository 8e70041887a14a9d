"""The coordinator's key-value store, through which workers exchange addresses."""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

from horovod._control.rpc import Reply


class _PendingGather(NamedTuple):
    workers: list[int]
    arrived: dict[int, tuple[Any, Reply]]


class StoreServer:
    """Posted values and gathers, by key.

    A value stays. A gather is forgotten once complete, so its key can be reused. The part of a key before any "#" is
    a scope, which a worker may leave.
    """

    def __init__(self) -> None:
        self._gathers: dict[str, _PendingGather] = {}
        self._gone: dict[int, str] = {}
        self._left: dict[str, dict[int, str]] = {}  # by scope, like `_gone`
        self._values: dict[str, Any] = {}
        self._readers: dict[str, list[Reply]] = {}

    def post(self, key: str, value: Any) -> None:
        self._values[key] = value
        for reply in self._readers.pop(key, []):
            reply({"value": value})

    def read(self, key: str, reply: Reply) -> None:
        if key in self._values:
            reply({"value": self._values[key]})
        else:
            self._readers.setdefault(key, []).append(reply)

    def operate(self, key: str, operation: str, arguments: list[Any]) -> Any:
        """Run an operation of a PyTorch store. Its values are bytes in hexadecimal, and its counters are digits."""
        held = self._values.get(key)
        match operation, arguments:
            case "has", []:
                return held is not None
            case "count", []:
                return sum(name.startswith(key) for name in self._values)
            case "delete", []:
                return self._values.pop(key, None) is not None
            case "set", [value]:
                return self.post(key, value)
            case "append", [value]:
                return self.post(key, (held or "") + value)
            case "add", [amount]:
                return self._add(key, amount)
            case "compare_set", [expected, desired]:
                if (held or "") == expected:
                    self.post(key, desired)
                return self._values.get(key, expected)
        raise ValueError(f"a store has no operation {operation!r} with {len(arguments)} arguments")

    def _add(self, key: str, amount: int) -> int | None:
        """Return the new total, or None if the key holds something other than a number."""
        try:
            total = amount + (int(bytes.fromhex(self._values[key])) if key in self._values else 0)
        except ValueError:
            return None
        self.post(key, str(total).encode().hex())
        return total

    def gather(self, key: str, workers: list[int], worker: int, value: Any, reply: Reply) -> None:
        gather = self._gathers.setdefault(key, _PendingGather(workers, {}))
        gather.arrived[worker] = (value, reply)
        if len(gather.arrived) == len(gather.workers):
            del self._gathers[key]
            values = [gather.arrived[member][0] for member in gather.workers]
            for _, answer in gather.arrived.values():
                answer({"value": values})
        else:
            self._fail_if_member_gone(key)

    def arrived_at(self, key: str) -> list[int]:
        return list(self._gathers[key].arrived) if key in self._gathers else []

    def worker_gone(self, worker: int, cause: str) -> None:
        self._gone[worker] = cause
        for key in list(self._gathers):
            self._fail_if_member_gone(key)

    def leave_scope(self, scope: str, worker: int, cause: str) -> None:
        self._left.setdefault(scope, {})[worker] = cause
        for key in list(self._gathers):
            self._fail_if_member_gone(key)

    def _fail_if_member_gone(self, key: str) -> None:
        gather = self._gathers[key]
        scopes = [key[:at] for at, letter in enumerate(key) if letter == "#"]
        absent = collections.ChainMap(self._gone, *(self._left.get(scope, {}) for scope in scopes))
        if causes := [cause for worker, cause in absent.items() if worker in gather.workers]:
            del self._gathers[key]
            for _, answer in gather.arrived.values():
                answer({"error": causes[0]})
