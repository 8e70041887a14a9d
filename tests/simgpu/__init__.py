"""Simulated GPUs, on which PyTorch's CUDA build runs without a GPU. README.md says how they work.

This module is what tests use. All but `is_active` need the simulator, and tell of the calling process alone.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from simgpu.library import library


class NcclLaunch(NamedTuple):
    """One collective, send or receive."""

    kind: str  # NCCL's name for it, such as "ncclAllReduce"
    count: int  # the number of elements, as NCCL was given it
    peer: int | None  # the other rank of a send or a receive
    communicator: int  # counts this process's communicators from 0
    kernel: int  # equal for the calls that one group fused
    stream: int  # as in torch.cuda.Stream.cuda_stream
    priority: int  # that stream's, where lower is more urgent
    thread_id: int  # as in threading.get_native_id()
    thread_name: str | None  # None unless the thread is Python's and still runs


def is_active() -> bool:
    """Whether this process runs on simulated GPUs."""
    return "SIMGPU_FOLDER" in os.environ


def races() -> list[str]:
    """The unordered accesses found so far, expected or not."""
    return [library().simgpu_race(index).decode() for index in range(library().simgpu_race_count())]


@contextlib.contextmanager
def expect_races() -> Iterator[list[str]]:
    """Keep the races of any thread during the block from failing the run. They are in the list once the block ends."""
    found: list[str] = []
    known_count = library().simgpu_race_count()
    library().simgpu_set_races_expected(True)
    try:
        yield found
    finally:
        library().simgpu_set_races_expected(False)
        found += races()[known_count:]


def race_log() -> Path:
    """The file to which all processes of this run add their unexpected races, one on each line."""
    return Path(os.environ["SIMGPU_FOLDER"], "races")


def nccl_launches() -> list[NcclLaunch]:
    """NCCL's calls in the order of their launch. A call in a CUDA graph is listed once, when it is captured."""
    thread_names = {thread.native_id: thread.name for thread in threading.enumerate()}
    records = map(library().simgpu_launch_record, range(library().simgpu_launch_count()))
    return [
        NcclLaunch(
            kind=record.kind.decode(),
            count=record.count,
            peer=record.peer if record.peer >= 0 else None,
            communicator=record.communicator,
            kernel=record.kernel,
            stream=record.stream or 0,
            priority=record.priority,
            thread_id=record.thread_id,
            thread_name=thread_names.get(record.thread_id),
        )
        for record in records
    ]


def communicator_count() -> int:
    """How many NCCL communicators have been made, those that have ended included."""
    return library().simgpu_communicator_count()


def fail_communicator(communicator: int) -> None:
    """Make a communicator report ncclRemoteError from now on, as it does after it has lost a peer."""
    if communicator not in range(communicator_count()):
        raise ValueError(f"There is no communicator {communicator}: this process has made {communicator_count()}.")
    library().simgpu_fail_communicator(communicator)
