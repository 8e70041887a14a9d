"""How the ranks of one group reach each other before they have a transport."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from horovod._control.rpc import Client
from horovod._errors import HorovodInternalError


@dataclasses.dataclass(frozen=True)
class Rendezvous:
    client: Client
    key: str  # unique to this group
    workers: Sequence[int]  # the coordinator's number for each member
    ranks: Sequence[int]  # the user's number for each member
    keep_waiting: Callable[[], None]  # called during every long wait, which it ends by raising

    @property
    def index(self) -> int:
        return self.workers.index(self.client.worker)

    @property
    def size(self) -> int:
        return len(self.workers)

    def among(self, indices: Sequence[int], purpose: str) -> Rendezvous:
        return dataclasses.replace(
            self,
            key=f"{self.key}/{purpose}",
            workers=[self.workers[index] for index in indices],
            ranks=[self.ranks[index] for index in indices],
        )

    def gather(self, topic: str, value: Any) -> list[Any]:
        return list(self._ask("gather", topic, workers=list(self.workers), value=value))

    def post(self, topic: str, value: Any) -> None:
        self.client.tell("post", key=f"{self.key}/{topic}", value=value)

    def read(self, topic: str) -> Any:
        return self._ask("read", topic)

    def lost(self, index: int) -> HorovodInternalError:
        return HorovodInternalError(f"rank {self.ranks[index]} has exited or shut down")

    def unreachable(self, index: int, address: str, cause: object) -> HorovodInternalError:
        return HorovodInternalError(
            f"rank {self.ranks[self.index]} at {self.client.address} cannot reach rank {self.ranks[index]} at "
            f"{address} ({cause}). If that rank is alive, open the firewall between the hosts, or choose "
            "another network with --network-interface."
        )

    def _ask(self, kind: str, topic: str, **fields: Any) -> Any:
        try:
            return self.client.ask(kind, self.keep_waiting, key=f"{self.key}/{topic}", **fields)
        except OSError as error:
            raise HorovodInternalError(f"The ranks could not meet: {error}") from None
