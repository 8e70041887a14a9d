"""The registry of transports for tensors that are not on the CPU, by type of device.

Requests are always negotiated on the CPU. A device's backend only moves the tensors, and reports on the kernels that
it has queued, so that the engine and the watchdog need not know which library it uses.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from horovod._core.transport.base import Transport
from horovod._core.transport.rendezvous import Rendezvous


@dataclasses.dataclass(eq=False)
class KernelLaunch:
    """The kernels of one operation. The host goes on once they are queued, so only events show their progress."""

    number: int  # the same on every rank
    what: str
    device: torch.device
    reached: Any  # an event recorded after the kernels that write the inputs
    finished: Any = None  # an event recorded after the operation's own kernels, once all are queued


class DeviceContext(NamedTuple):
    """What a device's backend needs of its process set."""

    rendezvous: Rendezvous | None
    cpu: Transport
    allgather_object: Callable[[Any], list[Any]]  # gathers a plain value from every rank
    choice: str  # the value of ROUNDEL_TRANSPORT
    is_elastic: bool


class DeviceBackend(abc.ABC):
    """One process set's transport for one type of device. It must not touch the device before transport() is called."""

    def __init__(self, context: DeviceContext) -> None:
        self._rendezvous, self._cpu, self._share, self._choice, self._is_elastic = context

    @classmethod  # noqa: B027
    def prepare(cls, address: str | None, rank: int, local_size: int, choice: str) -> None:
        """Set up the process in hvd.init(). `address` is where other hosts reach this one."""

    @property
    @abc.abstractmethod
    def is_asynchronous(self) -> bool:
        """Whether an operation can return before its result is there, and so before its failure is known."""

    @abc.abstractmethod
    def transport(self, device: torch.device, what: str, orders_launches: bool) -> Transport:
        """Return the transport for the running operation, which is described by `what`. This may be a collective.

        If `orders_launches` is set, the job has other process sets, and all must launch their kernels in one order.
        """

    @abc.abstractmethod
    def end_operation(self) -> None:
        """Called after each operation on device tensors, even one that raised or did not call transport()."""

    @abc.abstractmethod
    def check_capture(self) -> None:
        """Raise unless an operation can be captured in a graph. It is called before the request is sent."""

    @abc.abstractmethod
    def oldest_unfinished(self) -> tuple[KernelLaunch, bool] | None:
        """Return the first operation that the device has not finished, and whether it has begun. For the watchdog."""

    @abc.abstractmethod
    def synchronize(self, keep_waiting: Callable[[], None]) -> None:
        """Wait until the device has finished every operation so far, or `keep_waiting` raises."""

    @abc.abstractmethod
    def failure(self) -> str | None:
        """Describe the error that a queued kernel has met, if there is one."""

    @abc.abstractmethod
    def abort(self) -> None:
        """End the kernels that wait for a lost peer. It may be called from any thread, and does not wait."""

    @abc.abstractmethod
    def close(self, is_broken: bool) -> None: ...


_registry: dict[str, type[DeviceBackend]] = {}


def register_device(device_type: str, backend: type[DeviceBackend]) -> None:
    """Make process sets that are connected from now on use `backend` for tensors on this type of device."""
    _registry[device_type] = backend


def prepare_devices(address: str | None, rank: int, local_size: int, choice: str) -> None:
    for backend in _registry.values():
        backend.prepare(address, rank, local_size, choice)


class Devices:
    """One process set's backends, one for each registered type. Its methods apply DeviceBackend's to all of them."""

    def __init__(self, context: DeviceContext) -> None:
        self._by_type = {name: backend(context) for name, backend in _registry.items()}
        self._backends = self._by_type.values()
        self.orders_launches = False  # is set once the job has more than one process set
        self.running = ""  # the description of the operation that is running

    @property
    def is_asynchronous(self) -> bool:
        return any(backend.is_asynchronous for backend in self._backends)

    def transport(self, device: torch.device) -> Transport:
        return self._by_type[device.type].transport(device, self.running, self.orders_launches)

    def end_operation(self) -> None:
        for backend in self._backends:
            backend.end_operation()

    def check_capture(self) -> None:
        for backend in self._backends:
            backend.check_capture()

    def oldest_unfinished(self) -> tuple[KernelLaunch, bool] | None:
        return next(filter(None, (backend.oldest_unfinished() for backend in self._backends)), None)

    def synchronize(self, keep_waiting: Callable[[], None]) -> None:
        for backend in self._backends:
            backend.synchronize(keep_waiting)

    def failure(self) -> str | None:
        return next(filter(None, (backend.failure() for backend in self._backends)), None)

    def abort(self) -> None:
        for backend in self._backends:
            backend.abort()

    def close(self, is_broken: bool) -> None:
        for backend in self._backends:
            backend.close(is_broken)
