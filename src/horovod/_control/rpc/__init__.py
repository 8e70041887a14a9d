"""Authenticated messages over TCP, and a worker's connection to the coordinator."""

from horovod._control.rpc.addresses import (
    LOOPBACK,
    address_of,
    every_address,
    interface_addresses,
    interface_problem,
    is_loopback,
    is_this_host,
    local_end,
    outward_addresses,
    own_addresses,
    route_to,
)
from horovod._control.rpc.client import Client, for_at_most
from horovod._control.rpc.wire import TICK_SECONDS, Link, Listener, Message, Reply, connect, listen, open_handoff
