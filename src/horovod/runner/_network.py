"""Which names mean this host, and at which of its addresses other hosts can reach it."""

from __future__ import annotations

import contextlib
import os
import select
import socket
from collections.abc import Iterable

from horovod._control import rpc
from horovod._control.rpc import address_of, is_loopback, own_addresses
from horovod.runner._protocol import Check, Checked

LOOPBACK = "127.0.0.1"
_PROBE_SECONDS = 4.0


def is_this_host(name: str) -> bool:
    if is_loopback(name.lower()) or name.lower() == socket.gethostname().lower():
        return True
    try:
        found = {str(entry[4][0]) for entry in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)}
    except (OSError, UnicodeError):
        return False
    return any(map(is_loopback, found)) or not found.isdisjoint(own_addresses())


def route_to(address: str) -> list[str]:
    """The address from which this host would send to a numeric one, if there is any. Nothing is sent."""
    with contextlib.suppress(OSError, UnicodeError):
        family, kind, _, _, target = socket.getaddrinfo(address, 9, 0, socket.SOCK_DGRAM, 0, socket.AI_NUMERICHOST)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return [local_end(probe)]
    return []


def local_end(connection: socket.socket) -> str:
    return str(connection.getsockname()[0]).removeprefix("::ffff:")


def wait_for_frames(link: rpc.Link, timeout: float | None = None) -> list[bytes]:
    """Return at least one frame. Raises TimeoutError when not a byte comes in time."""
    poller = select.poll()
    poller.register(link.socket, select.POLLIN)
    while not (frames := link.receive_frames()):
        if not poller.poll(None if timeout is None else timeout * 1000):
            raise TimeoutError(f"no word from it for {timeout:g} s")
    return frames


def candidates(likely: Iterable[str]) -> list[str]:
    """This host's outward addresses, the likely ones first. A hint that is not its own, as behind NAT, is dropped."""
    own = [address for address in own_addresses() if not is_loopback(address)]
    return [address for address in dict.fromkeys([*likely, *own]) if address in own]


def run_check(check: Check) -> Checked:
    """An agent's answer to Check. The handshake tells the launcher from a bridge of this host's with its address."""
    from concurrent.futures import ThreadPoolExecutor

    if problem := _find_problem(check):
        return Checked(problem, {}, {})
    sources, errors = {}, {}

    def attempt(address: str) -> None:
        try:
            with contextlib.closing(rpc.connect(address, check.port, check.secret, _PROBE_SECONDS)) as link:
                sources[address] = local_end(link.socket)
        except OSError as error:
            errors[address] = error.strerror or str(error)

    with ThreadPoolExecutor(max(1, len(check.addresses))) as pool:
        list(pool.map(attempt, check.addresses))
    return Checked("", sources, errors)


def interface_problem(interfaces: str) -> str:
    try:
        if interfaces:
            address_of(interfaces)
    except LookupError as error:
        return f"{error}, and give it to --network-interface"
    return ""


def _find_problem(check: Check) -> str:
    for path in check.paths:
        if not os.path.exists(path):
            return f"{path} does not exist there; copy it to the same path on every host, or use a shared folder"
    return interface_problem(check.interfaces)
