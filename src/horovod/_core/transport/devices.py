"""The registry of transports for tensors that are not on the CPU, by type of device.

Requests are always negotiated on the CPU. A device's backend only moves the tensors, and logs the kernels that it has
queued, so that the engine and the watchdog need not know which library it uses.
"""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from horovod._core.transport.base import Transport
from horovod._core.transport.call_log import CallLog
from horovod._core.transport.rendezvous import Rendezvous


class DeviceContext(NamedTuple):
    """What a device's backend needs of its process set."""

    rendezvous: Rendezvous | None
    cpu: Transport
    allgather_object: Callable[[Any], list[Any]]  # gathers a plain value from every rank
    choice: str  # the value of ROUNDEL_TRANSPORT
    is_elastic: bool


class DeviceBackend(abc.ABC):
    """One process set's transport for one type of device. It must not touch the device before transport() is called."""

    def __init__(self, context: DeviceContext, log: CallLog) -> None:
        self._log = log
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
    def adopt(self, backend: Any) -> None:
        """Take charge of the failures, the abort and the closing of a torch.distributed group's back end."""

    @abc.abstractmethod
    def note_capture(self) -> None:
        """Note that a graph is about to hold one of its kernels."""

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


def has_backend(device: torch.device) -> bool:
    return device.type in _registry


def prepare_devices(address: str | None, rank: int, local_size: int, choice: str) -> None:
    for backend in _registry.values():
        backend.prepare(address, rank, local_size, choice)


class Devices:
    """One process set's backends, one for each registered type. Its methods apply DeviceBackend's to all of them.

    Operations with different `stream_index` values get separate backends, so that their transfers can overlap.
    """

    def __init__(self, context: DeviceContext) -> None:
        self._context = context
        # The log of the set's own calls has the empty key. Any other key is the name of a group, from name_group().
        self.logs = {"": CallLog()}
        self._by_key = {(name, 0): backend(context, self.logs[""]) for name, backend in _registry.items()}
        self._backends = list(self._by_key.values())
        self.orders_launches = False  # is set once the job has more than one process set
        self.running = ""  # the description of the operation that is running
        self.stream_index = 0  # that operation's

    @property
    def is_asynchronous(self) -> bool:
        return any(backend.is_asynchronous for backend in self._backends)

    def backend(self, device_type: str, stream_index: int = 0) -> DeviceBackend:
        key = device_type, stream_index
        if key not in self._by_key:
            rendezvous = self._context.rendezvous
            if rendezvous is not None:
                rendezvous = rendezvous.among(range(rendezvous.size), f"stream{stream_index}")
            self._by_key[key] = _registry[device_type](self._context._replace(rendezvous=rendezvous), self.logs[""])
            self._backends = list(self._by_key.values())
        return self._by_key[key]

    def transport(self, device: torch.device) -> Transport:
        return self.backend(device.type, self.stream_index).transport(device, self.running, self.orders_launches)

    def end_operation(self) -> None:
        for backend in self._backends:
            backend.end_operation()

    def check_capture(self, stream_index: int) -> None:
        for name in _registry:
            self.backend(name, stream_index).check_capture()

    def synchronize(self, keep_waiting: Callable[[], None]) -> None:
        """Wait until the devices have finished every call so far, or `keep_waiting` raises."""
        for log in list(self.logs.values()):
            log.wait(keep_waiting)

    def failure(self) -> str | None:
        return next(filter(None, (backend.failure() for backend in self._backends)), None)

    def abort(self) -> None:
        for backend in self._backends:
            backend.abort()

    def close(self, is_broken: bool) -> None:
        for backend in self._backends:
            backend.close(is_broken)
