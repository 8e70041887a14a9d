"""Network interfaces and their addresses."""

from __future__ import annotations

import ipaddress
import socket


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def interface_addresses() -> dict[str, list[str]]:
    """The usable addresses of each interface that is up, IPv4 first."""
    import psutil  # only jobs on several hosts pay for it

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
