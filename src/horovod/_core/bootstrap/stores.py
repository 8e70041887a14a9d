"""The store that ranks use once they have reached the coordinator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from horovod._control.rpc import Client
from horovod._core.transport import Store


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

    def operate(self, key: str, operation: str, arguments: Sequence[Any], keep_waiting: Callable[[], None]) -> Any:
        return self._client.ask("operate", keep_waiting, key=key, operation=operation, arguments=list(arguments))
