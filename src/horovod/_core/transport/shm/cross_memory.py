"""Reading a tensor straight from the other rank of a pair, with Linux's process_vm_readv.

[Note: Cross-memory reads]
Shared memory costs two copies, one into a slot and one out of it. A read from the peer's own memory costs one. It only
ever reads, so a rank that has left a collective early cannot have its memory overwritten.

The kernel may refuse a read: under a ptrace policy such as Ubuntu's, between containers, or for memory that a device
driver owns. So the ranks tell each other whether their reads worked. If one failed, both repeat the collective through
the slots, and use only those from then on.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import logging
import os
import secrets
import struct
from collections.abc import Callable, Sequence

# The arguments are the address to fill, the offset in the peer's tensor, and the number of bytes.
Read = Callable[[int, int, int], None]

_log = logging.getLogger(__name__)
_IOVEC = struct.Struct("PN")
_TOKEN_BYTES = 16
_LOCATION = struct.Struct(f"iPP{_TOKEN_BYTES}s")  # the process id, the addresses of the tensor and the token, the token


@functools.cache
def _process_vm_readv() -> Callable[..., int]:
    function = ctypes.CDLL(None, use_errno=True).process_vm_readv
    function.restype = ctypes.c_ssize_t
    function.argtypes = [ctypes.c_int, ctypes.c_char_p, ctypes.c_ulong, ctypes.c_char_p, ctypes.c_ulong, ctypes.c_ulong]
    return function


def _read(pid: int, base: int, address: int, offset: int, length: int) -> None:
    while length:  # One call moves at most 2 GiB.
        done = _process_vm_readv()(pid, _IOVEC.pack(address, length), 1, _IOVEC.pack(base + offset, length), 1, 0)
        if done <= 0:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        address, offset, length = address + done, offset + done, length - done


class CrossMemory:
    """One rank's access to its peer's memory. See [Note: Cross-memory reads]."""

    def __init__(self, rank: int) -> None:
        self.is_usable = True  # It is always the same on both ranks.
        self._peer = 1 - rank
        self._token = ctypes.create_string_buffer(secrets.token_bytes(_TOKEN_BYTES), _TOKEN_BYTES)

    def attempt(
        self, exchange: Callable[[bytes], Sequence[bytes]], address: int, collective: Callable[[Read], None]
    ) -> bool:
        """Let the peer read from `address` while `collective` reads from the peer. Return whether both succeeded."""
        own = _LOCATION.pack(os.getpid(), address, ctypes.addressof(self._token), self._token.raw)
        pid, peer_address, token_address, token = _LOCATION.unpack(exchange(own)[self._peer])
        outcome = b""
        try:
            _check_token(pid, token_address, token)
            collective(functools.partial(_read, pid, peer_address))
        except OSError as error:
            _log.debug("the peer's memory cannot be read (%s), so tensors go through shared memory", error)
            outcome = b"failed"
        self.is_usable = not any(exchange(outcome))
        # A peer that is interrupted in the exchange above may change its tensor while this rank still reads it. Such a
        # peer never comes to this second exchange, so this rank raises and does not return what it has read.
        exchange(b"")
        return self.is_usable


def _check_token(pid: int, address: int, token: bytes) -> None:
    """Prove that `pid` is the peer. In another PID namespace, the same number means another process."""
    found = ctypes.create_string_buffer(_TOKEN_BYTES)
    _read(pid, address, ctypes.addressof(found), 0, _TOKEN_BYTES)
    if found.raw != token:
        raise OSError(errno.ESRCH, "the peer is in another PID namespace")
