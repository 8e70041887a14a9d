"""The coordinator's notice board, through which workers find each other."""

from __future__ import annotations

from typing import Any

from horovod._control.rpc import Reply


class _Gathering:
    def __init__(self, workers: list[int]) -> None:
        self.workers = workers
        self.arrived: dict[int, tuple[Any, Reply]] = {}


class Board:
    """A gathering is forgotten when it completes, so its key can be used again. A notice stays."""

    def __init__(self) -> None:
        self._gatherings: dict[str, _Gathering] = {}
        self._gone: dict[int, str] = {}
        self._notices: dict[str, Any] = {}
        self._readers: dict[str, list[Reply]] = {}

    def post(self, key: str, value: Any) -> None:
        self._notices[key] = value
        for reply in self._readers.pop(key, []):
            reply({"value": value})

    def read(self, key: str, reply: Reply) -> None:
        if key in self._notices:
            reply({"value": self._notices[key]})
        else:
            self._readers.setdefault(key, []).append(reply)

    def gather(self, key: str, workers: list[int], worker: int, value: Any, reply: Reply) -> None:
        gathering = self._gatherings.setdefault(key, _Gathering(workers))
        gathering.arrived[worker] = (value, reply)
        if len(gathering.arrived) == len(gathering.workers):
            del self._gatherings[key]
            values = [gathering.arrived[member][0] for member in gathering.workers]
            for _, answer in gathering.arrived.values():
                answer({"value": values})
        else:
            self._fail_if_hopeless(key)

    def arrived_at(self, key: str) -> list[int]:
        return list(self._gatherings[key].arrived) if key in self._gatherings else []

    def worker_gone(self, worker: int, cause: str) -> None:
        self._gone[worker] = cause
        for key in list(self._gatherings):
            self._fail_if_hopeless(key)

    def _fail_if_hopeless(self, key: str) -> None:
        gathering = self._gatherings[key]
        if causes := [cause for worker, cause in self._gone.items() if worker in gathering.workers]:
            del self._gatherings[key]
            for _, answer in gathering.arrived.values():
                answer({"error": causes[0]})
