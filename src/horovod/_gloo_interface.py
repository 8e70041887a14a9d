"""A default network for the Gloo groups of a script, under --network-interface or where Gloo's own choice cannot work.

Gloo listens at the address of the host's name. If that is a loopback address or there is none, it listens on loopback,
and the other hosts cannot connect.
"""

from __future__ import annotations

import contextlib
import os
import socket

from horovod._control import Credentials
from horovod._control.rpc import address_of, interface_addresses, is_loopback, route_to
from horovod._settings import variable_of


def set_default() -> None:
    """Call this before a group is made. It does nothing on one host, or if the user has set Gloo's own variable."""
    variable, credentials = variable_of("torch_interfaces"), Credentials.from_environment(os.environ)
    if os.environ.get(variable) or credentials is None or is_loopback(credentials.host):
        return
    if os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE"):
        return
    interfaces = interface_addresses()
    owners = {address: name for name, addresses in interfaces.items() for address in addresses}
    named = next((address for address in _addresses_of_own_name() if address in owners or is_loopback(address)), None)
    chosen = os.environ.get(variable_of("interfaces"))
    if not chosen and named is not None and not is_loopback(named):
        return
    with contextlib.suppress(LookupError):
        # Gloo reads the process's variables, and Roundel reads os.environ, which putenv() leaves as it is. So Roundel's
        # own transports do not take this for the user's choice.
        os.putenv(variable, owners[address_of(chosen) if chosen else route_to(credentials.host)[0]])


def _addresses_of_own_name() -> list[str]:
    try:
        return [str(entry[4][0]) for entry in socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []
