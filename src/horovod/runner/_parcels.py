"""Byte strings of any size over an authenticated link."""

from __future__ import annotations

from horovod._control import rpc
from horovod.runner._network import wait_for_frames

_CHUNK_BYTES = 1 << 18


def send_parcels(link: rpc.Link, parcels: list[bytes]) -> None:
    """An empty frame ends each parcel, so that its size has no limit."""
    for parcel in parcels:
        for start in range(0, len(parcel), _CHUNK_BYTES):
            link.send_patiently(parcel[start : start + _CHUNK_BYTES])
        link.send_patiently(b"")


def receive_parcels(link: rpc.Link, count: int) -> list[bytearray]:
    parcels = [bytearray()]
    while len(parcels) <= count:
        for frame in wait_for_frames(link):
            parcels[-1] += frame
            if not frame:
                parcels.append(bytearray())
    return parcels[:count]
