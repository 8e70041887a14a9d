"""How the ranks of one group exchange addresses before they have a transport."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from horovod._errors import HorovodInternalError


class Store(abc.ABC):
    """A key-value store that all workers of a job can reach. Values are whatever JSON can hold.

    A call that waits must call `keep_waiting` several times a second, which ends the wait by raising. A store that
    cannot be reached raises OSError.
    """

    worker: int  # this process's number among the users of the store
    address: str  # the address at which peers can reach this host
    job: str  # an id of the job, which goes into the names of its shared memory
    secret: str  # authenticates the TCP connections between workers

    @abc.abstractmethod
    def set(self, key: str, value: Any) -> None: ...

    @abc.abstractmethod
    def get(self, key: str, keep_waiting: Callable[[], None]) -> Any:
        """Wait until `key` is set, and return its value."""

    @abc.abstractmethod
    def operate(self, key: str, operation: str, arguments: Sequence[Any], keep_waiting: Callable[[], None]) -> Any:
        """Run one of the atomic operations of a PyTorch store, whose values are bytes in hexadecimal."""

    def gather(self, key: str, workers: Sequence[int], value: Any, keep_waiting: Callable[[], None]) -> list[Any]:
        """Return the value that each of `workers` gave for `key`. A store that can do it in one call overrides this."""
        self.set(f"{key}/{self.worker}", value)
        return [self.get(f"{key}/{worker}", keep_waiting) for worker in workers]


@dataclasses.dataclass(frozen=True)
class Rendezvous:
    """One group's view of a store. Its members are addressed by their index in the group."""

    store: Store
    key: str  # the prefix of this group's keys, which no other group uses
    workers: Sequence[int]  # each member's number in the store
    ranks: Sequence[int]  # each member's hvd.rank(), for messages
    keep_waiting: Callable[[], None]  # is called during every long wait, and ends the wait by raising

    @property
    def index(self) -> int:
        return self.workers.index(self.store.worker)

    @property
    def size(self) -> int:
        return len(self.workers)

    def among(self, indices: Sequence[int], purpose: str) -> Rendezvous:
        """Return the rendezvous of a subgroup, whose keys are kept apart by `purpose`."""
        return dataclasses.replace(
            self,
            key=f"{self.key}/{purpose}",
            workers=[self.workers[index] for index in indices],
            ranks=[self.ranks[index] for index in indices],
        )

    def waiting_with(self, keep_waiting: Callable[[], None]) -> Rendezvous:
        return dataclasses.replace(self, keep_waiting=keep_waiting)

    def set(self, topic: str, value: Any) -> None:
        self.store.set(f"{self.key}/{topic}", value)

    def get(self, topic: str) -> Any:
        return self._wait_for(self.store.get, topic)

    def gather(self, topic: str, value: Any) -> list[Any]:
        return self._wait_for(self.store.gather, topic, self.workers, value)

    def operate(self, topic: str, operation: str, arguments: Sequence[Any]) -> Any:
        return self._wait_for(self.store.operate, topic, operation, arguments)

    def _wait_for(self, call: Callable[..., Any], topic: str, *arguments: Any) -> Any:
        try:
            return call(f"{self.key}/{topic}", *arguments, self.keep_waiting)
        except OSError as error:
            raise HorovodInternalError(f"The ranks could not meet: {error}") from None

    def lost(self, index: int) -> HorovodInternalError:
        return HorovodInternalError(f"rank {self.ranks[index]} has exited or shut down")

    def unreachable(self, index: int, address: str, cause: object) -> HorovodInternalError:
        return HorovodInternalError(
            f"rank {self.ranks[self.index]} at {self.store.address} cannot reach rank {self.ranks[index]} at "
            f"{address} ({cause}). If that rank is alive, open the firewall between the hosts, or choose "
            "another network with --network-interface."
        )
