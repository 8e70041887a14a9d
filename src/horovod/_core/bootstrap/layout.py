"""Working out, from what each rank says of itself, which ranks share a host and at which address each listens."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Hashable, Sequence

from horovod._control.rpc import is_loopback


def number_hosts(labels: Sequence[Hashable], local_ranks: Sequence[int]) -> list[int]:
    """Give each rank a host. Labels may repeat between hosts, which the launcher's local ranks then tell apart."""
    hosts: list[int] = []
    label_of: list[Hashable] = []
    sizes: list[int] = []
    for label, local_rank in zip(labels, local_ranks, strict=True):
        fitting = [host for host, size in enumerate(sizes) if size == local_rank] if local_rank else []
        alike = [host for host, other in enumerate(label_of) if other == label] if local_rank else []
        if choices := [host for host in alike if sizes[host] == local_rank] or alike or fitting:
            host = hosts[-1] if hosts[-1] in choices else choices[0]
        else:
            host = len(sizes)
            label_of.append(label)
            sizes.append(0)
        sizes[host] += 1
        hosts.append(host)
    return hosts


def address_towards(peers: Sequence[str]) -> str | None:
    """This host's address on the route to the first of `peers` that is elsewhere. Nothing is sent."""
    for peer in peers:
        if peer and not is_loopback(peer):
            family = socket.AF_INET6 if ":" in peer else socket.AF_INET
            with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((peer, 9))
                return str(probe.getsockname()[0])
    return None
