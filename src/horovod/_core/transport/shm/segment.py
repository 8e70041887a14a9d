"""Finding the ranks that share memory with this one, and mapping a segment with them."""

from __future__ import annotations

import _multiprocessing
import contextlib
import dataclasses
import fcntl
import mmap
import os
import secrets
import shutil
import socket
import warnings
from collections.abc import Callable
from typing import Any

from horovod._control import SHARED_MEMORY_FOLDER, name_ranks, shared_memory_prefix
from horovod._core.transport.rendezvous import Rendezvous

_COUNTING = 1  # SemLock's kind for a plain semaphore
_SemLock: Any = _multiprocessing.SemLock  # Unlike multiprocessing's wrappers, this starts no resource tracker.
_FRACTION_LEFT_FREE = 0.75
_MOST_BYTES_LEFT_FREE = 2**30
_warned = False


@dataclasses.dataclass
class Segment:
    rendezvous: Rendezvous  # of the ranks that map it
    memory: mmap.mmap
    descriptor: int  # each rank locks the byte at its index for as long as it takes part
    semaphores: list[Any]  # one for each rank

    def is_present(self, index: int) -> bool:
        # kill(pid, 0) would report a zombie as alive. A lock ends with its process, and a fork does not inherit it.
        try:
            fcntl.lockf(self.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, index)
        except OSError:
            return True
        return False

    def leave(self) -> None:
        os.close(self.descriptor)


def share_memory(
    rendezvous: Rendezvous, lengths_for: Callable[[int], list[int]]
) -> tuple[list[list[int]], Segment | None]:
    """Split the ranks into groups that share memory. Return the groups, and this rank's segment unless it is alone.

    `lengths_for` lists the lengths that the segment of so many ranks may have, the longest first.
    """
    name = shared_memory_prefix(rendezvous.store.job) + secrets.token_hex(8)
    segment, problem = None, ""
    # Every name is unlinked before this function returns, so that a later kill leaves nothing behind.
    with contextlib.ExitStack() as cleanup:
        try:
            semaphore = _SemLock(_COUNTING, 0, _SemLock.SEM_VALUE_MAX, _semaphore_of(name), False)
            cleanup.callback(_unlink_semaphore, name)
        except OSError as error:
            semaphore, problem = None, str(error)
        names, hosts = zip(*rendezvous.gather("token", [name, socket.gethostname()]), strict=True)

        # Host names and boot ids can mislead. Seeing a rank's randomly named semaphore proves that memory is shared.
        visible = (index for index, other in enumerate(names) if _sees_semaphore(other))
        leaders = rendezvous.gather("leader", rendezvous.index if problem else next(visible, rendezvous.index))
        leader = leaders[rendezvous.index]
        group = [index for index, other in enumerate(leaders) if other == leader]
        if len(group) > 1:
            local = rendezvous.among(group, f"host{leader}")
            cleanup.callback(_unlink, name)
            try:
                segment = _attach(local, [names[index] for index in group], semaphore, lengths_for(len(group)))
            except OSError as error:
                problem = str(error)
        problems = rendezvous.gather("attached", problem)

    failed = {leaders[index] for index, text in enumerate(problems) if text}
    if segment and leader in failed:
        segment.leave()
        segment = None
    _warn_once(
        rendezvous, [index for index, text in enumerate(problems) if text and hosts.count(hosts[index]) > 1], problem
    )
    groups: dict[int, list[int]] = {}
    for index, first in enumerate(leaders):
        groups.setdefault(index if first in failed else first, []).append(index)
    return list(groups.values()), segment


def _attach(local: Rendezvous, names: list[str], own_semaphore: Any, lengths: list[int]) -> Segment:
    problem = ""
    if local.index == 0:
        try:
            _reserve(_path(names[0]), _choose_length(lengths))
        except OSError as error:
            problem = str(error)
    if problem := local.gather("reserved", problem)[0]:
        raise OSError(problem)
    descriptor = os.open(_path(names[0]), os.O_RDWR)
    try:
        memory = mmap.mmap(descriptor, 0)
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, local.index)
        semaphores = [
            own_semaphore
            if index == local.index
            else _SemLock._rebuild(0, _COUNTING, _SemLock.SEM_VALUE_MAX, _semaphore_of(name))
            for index, name in enumerate(names)
        ]
    except BaseException:
        os.close(descriptor)
        raise
    return Segment(local, memory, descriptor, semaphores)


def _choose_length(lengths: list[int]) -> int:
    """Return the first length that leaves room for others, such as a DataLoader's batches, or else the last."""
    total, _, free = shutil.disk_usage(SHARED_MEMORY_FOLDER)
    spare = free - min(total * _FRACTION_LEFT_FREE, _MOST_BYTES_LEFT_FREE)
    return next((length for length in lengths if length <= spare), lengths[-1])


def _reserve(path: str, length: int) -> None:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        # Touching a page that was not reserved raises SIGBUS once the folder is full.
        os.posix_fallocate(descriptor, 0, length)
    finally:
        os.close(descriptor)


def _warn_once(rendezvous: Rendezvous, affected: list[int], problem: str) -> None:
    global _warned
    is_first, _warned = affected and not _warned, _warned or bool(affected)
    if is_first and affected[0] == rendezvous.index:
        warnings.warn(
            f"{name_ranks(rendezvous.ranks[index] for index in affected)} cannot use {SHARED_MEMORY_FOLDER} "
            f"({problem}), so Roundel falls back to Gloo, which is slower. Give {SHARED_MEMORY_FOLDER} more room "
            "(in Docker, --shm-size), or set ROUNDEL_TRANSPORT=gloo to silence this.",
            RuntimeWarning,
            stacklevel=1,
        )


def _semaphore_of(name: str) -> str:
    """glibc puts "sem." before a semaphore's file name. musl does not, so the name must differ from the segment's."""
    return f"/{name}-fence"


def _sees_semaphore(name: str) -> bool:
    # Only a file that this rank's own C library would open counts, since a peer may use another one.
    try:
        _SemLock._rebuild(0, _COUNTING, _SemLock.SEM_VALUE_MAX, _semaphore_of(name))
    except OSError:
        return False
    return True


def _unlink_semaphore(name: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        _multiprocessing.sem_unlink(_semaphore_of(name))


def _path(name: str) -> str:
    return os.path.join(SHARED_MEMORY_FOLDER, name)


def _unlink(name: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(_path(name))
