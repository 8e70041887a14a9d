"""Choosing the transports of one group of ranks."""

from __future__ import annotations

import contextlib
import logging
import marshal
from collections.abc import Callable
from typing import Any

import torch

from horovod._control import allow_more_open_files, name_ranks
from horovod._control.health import GLOO_ON_ONE_HOST, LINK, SHARED_MEMORY
from horovod._core.transport.authenticated import Authenticated
from horovod._core.transport.base import CPU, MARSHAL_VERSION, ControlChannel, Transport
from horovod._core.transport.devices import DeviceContext, Devices
from horovod._core.transport.fusion import Fuser
from horovod._core.transport.gloo import Gloo
from horovod._core.transport.hierarchical import Hierarchical
from horovod._core.transport.host_levels import HostLevels, LevelsByAlltoall, LevelsByFirstRanks, alltoall_on
from horovod._core.transport.host_tree import connect_tree
from horovod._core.transport.inline import InlineTransport
from horovod._core.transport.rendezvous import Rendezvous
from horovod._core.transport.shm import SharedMemory, segment_sizes, share_memory
from horovod._core.transport.single_rank import SingleRank

_log = logging.getLogger(__name__)


class Communicator:
    """The control channel and the transports of one process set. All members must construct it together."""

    control: ControlChannel
    _cpu: Transport

    def __init__(
        self, rendezvous: Rendezvous | None, choice: str, is_elastic: bool, instrument: Callable[[Any], Transport]
    ) -> None:
        """`choice` is the value of ROUNDEL_TRANSPORT, and `instrument` may wrap a transport in order to time it."""
        self._rendezvous, self._only_gloo, self._instrument = rendezvous, choice == "gloo", instrument
        self.path = SHARED_MEMORY
        self.cached_allreduces: dict[Any, Any] = {}  # the cache of ops/allreduce.py
        self.hosts = [[0]]  # the ranks that share memory, for each host
        with contextlib.ExitStack() as opened:
            if rendezvous is None or rendezvous.size == 1:
                self.control = self._cpu = SingleRank()
            else:
                self._connect(rendezvous, opened)
            self._opened = opened.pop_all()
        self.rank, self.size = self._cpu.rank, self._cpu.size
        self.has_fixed_order = self._cpu.has_fixed_order
        self.is_one_host = self.control is self._cpu
        self.fuser = Fuser()
        self.inline = InlineTransport(self.rank, self.size, self.control.payload_bytes)
        self.devices = Devices(DeviceContext(rendezvous, self._cpu, self.allgather_object, choice, is_elastic))
        # ROUNDEL_TRANSPORT=nccl makes even one rank reduce its gradients, which shows what that costs.
        self.is_alone = self.size == 1 and choice != "nccl"
        if rendezvous is not None:
            rank, members = rendezvous.ranks[self.rank], name_ranks(rendezvous.ranks)
            _log.debug("rank %d reaches %s through the %s transport", rank, members, type(self._cpu).__name__)

    def _connect(self, rendezvous: Rendezvous, opened: contextlib.ExitStack) -> None:
        hosts, segment = ([], None) if self._only_gloo else share_memory(rendezvous, segment_sizes)
        local = opened.enter_context(contextlib.closing(SharedMemory(segment) if segment else SingleRank()))
        self.hosts = hosts or [[index] for index in range(rendezvous.size)]
        if len(hosts) == 1:
            self.control = self._cpu = local
            return
        self.path = LINK if len(set(rendezvous.gather("address", rendezvous.store.address))) > 1 else GLOO_ON_ONE_HOST
        # Gloo holds a socket for each peer, in the group of the hosts' first ranks and again in that of all ranks.
        allow_more_open_files(2 * rendezvous.size)
        self.control = opened.enter_context(contextlib.closing(connect_tree(rendezvous, self.hosts, local)))
        self._cpu = Hierarchical(rendezvous, hosts, local) if 0 < len(hosts) < rendezvous.size else Gloo(rendezvous)
        opened.callback(self._cpu.close)
        # Wait for all ranks, since one that exited now would make Gloo fail on another that is still connecting.
        self.allgather_object(None)

    def transport(self, device: torch.device) -> Transport:
        """Return the transport for tensors on `device`. Call it only from inside an operation."""
        return self._instrument(self._cpu if device is CPU or device.type == "cpu" else self.devices.transport(device))

    def host_levels(self, device: torch.device) -> HostLevels:
        """Return the levels inside and between several hosts, for tensors on `device`. Call it inside an operation."""
        if device.type != "cpu":
            return LevelsByAlltoall(alltoall_on(self.transport(device)), self.hosts, self.rank)
        if isinstance(self._cpu, Hierarchical):
            return self._cpu.levels()
        return LevelsByFirstRanks(SingleRank(), self.transport(CPU), self.rank, self.size)

    def transport_for_pickles(self) -> Transport:
        """Return the transport for CPU tensors that will be unpickled. See [Note: Authenticated bytes]."""
        transport = self.transport(CPU)
        return transport if self.is_one_host else Authenticated(transport, self.allgather_object)

    def allgather_object(self, value: Any) -> list[Any]:
        """Gather one plain value from every rank over the control channel. Call it only from inside an operation."""
        own = marshal.dumps(value, MARSHAL_VERSION)
        return [value if other == own else marshal.loads(other) for other in self.control.exchange(own)]

    def disconnect(self) -> None:
        """Close the CPU's transports, which tells the peers that this rank has gone. `devices` is closed separately."""
        self._opened.close()
        self.fuser = Fuser()  # Dropping the old one closes the file descriptors of its buffers.
