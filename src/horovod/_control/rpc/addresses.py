"""Network interfaces and their addresses."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
from collections.abc import Iterable

LOOPBACK = "127.0.0.1"


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def interface_addresses() -> dict[str, list[str]]:
    """The usable addresses of each interface that is up, IPv4 first."""
    import psutil  # Only jobs on several hosts need this import.

    states = psutil.net_if_stats()
    return {
        name: [
            entry.address
            for family in (socket.AF_INET, socket.AF_INET6)
            for entry in entries
            if entry.family == family and "%" not in entry.address
        ]
        for name, entries in psutil.net_if_addrs().items()
        if name not in states or states[name].isup
    }


def own_addresses() -> list[str]:
    return [address for addresses in interface_addresses().values() for address in addresses]


def every_address() -> str:
    """The address at which to listen for other hosts."""
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def address_of(interfaces: str) -> str:
    """The address of the first of these comma-separated interfaces that this host has. Raises LookupError."""
    known = {name: addresses for name, addresses in interface_addresses().items() if addresses}
    for name in interfaces.split(","):
        if addresses := known.get(name.strip()):
            return addresses[0]
    choices = ", ".join(f"{name} ({addresses[0]})" for name, addresses in known.items())
    raise LookupError(f"no network interface {interfaces!r} is up with an address; choose from {choices}")


def is_this_host(name: str) -> bool:
    if is_loopback(name.lower()) or name.lower() == socket.gethostname().lower():
        return True
    try:
        found = {str(entry[4][0]) for entry in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)}
    except (OSError, UnicodeError):
        return False
    return any(map(is_loopback, found)) or not found.isdisjoint(own_addresses())


def route_to(address: str) -> list[str]:
    """Return the local address that routes to a numeric address, in a list that may be empty. Nothing is sent."""
    with contextlib.suppress(OSError, UnicodeError):
        family, kind, _, _, target = socket.getaddrinfo(address, 9, 0, socket.SOCK_DGRAM, 0, socket.AI_NUMERICHOST)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return [local_end(probe)]
    return []


def local_end(connection: socket.socket) -> str:
    return str(connection.getsockname()[0]).removeprefix("::ffff:")


def outward_addresses(likely: Iterable[str]) -> list[str]:
    """Return this host's non-loopback addresses, the likely ones first.

    Hints that are not its own (NAT) are dropped.
    """
    own = [address for address in own_addresses() if not is_loopback(address)]
    return [address for address in dict.fromkeys([*likely, *own]) if address in own]


def interface_problem(interfaces: str) -> str:
    try:
        if interfaces:
            address_of(interfaces)
    except LookupError as error:
        return f"{error}, and give it to --network-interface"
    return ""
