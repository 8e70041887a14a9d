"""Authenticated messages over TCP, and a worker's connection to the coordinator."""

from horovod._control.rpc.addresses import address_of, every_address, interface_addresses, is_loopback, own_addresses
from horovod._control.rpc.client import Client, for_at_most
from horovod._control.rpc.wire import TICK_SECONDS, Link, Listener, Message, Reply, connect, listen
