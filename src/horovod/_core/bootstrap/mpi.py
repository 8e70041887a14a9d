"""mpi4py's communicators. Importing mpi4py.MPI starts MPI, so nothing here does so until it is called."""

from __future__ import annotations

import array
import itertools
import json
from typing import Any

from horovod._errors import ArgumentError


def is_communicator(value: Any) -> bool:
    return hasattr(value, "Get_rank")


def world() -> Any:
    """COMM_WORLD, or None without a working mpi4py."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):  # the second when it finds no MPI library
        return None
    if not MPI.Is_initialized():
        MPI.Init()
    return MPI.COMM_WORLD


def is_on_one_host(comm: Any) -> bool:
    """Whether all members share one host. All must call it."""
    from mpi4py import MPI

    neighbours = comm.Split_type(MPI.COMM_TYPE_SHARED)
    try:
        return bool(neighbours.Get_size() == comm.Get_size())
    finally:
        neighbours.Free()


def allgather(comm: Any, value: Any) -> list[Any]:
    """Gather a plain value from every member. mpi4py's own method would load pickles that nothing authenticates."""
    own, lengths = json.dumps(value).encode(), array.array("i", [0] * comm.Get_size())
    comm.Allgather(array.array("i", [len(own)]), lengths)
    comm.Allgatherv(own, (joined := bytearray(sum(lengths)), list(lengths)))
    return [json.loads(joined[start:stop]) for start, stop in itertools.pairwise([0, *itertools.accumulate(lengths)])]


def world_ranks(comm: Any, size: int) -> list[int]:
    """The launcher's number for each member of `comm`, in a job of `size` processes. COMM_NULL has no members."""
    everyone = world()
    if everyone.Get_size() != size:
        raise ArgumentError(
            f"An mpi4py communicator cannot describe this job of {size} ranks, since MPI.COMM_WORLD has "
            f"{everyone.Get_size()}. Start it with the mpirun that mpi4py was built for, or pass a list of ranks."
        )
    if not comm:
        return []
    members, whole = comm.Get_group(), everyone.Get_group()
    try:
        return list(type(members).Translate_ranks(members, list(range(members.Get_size())), whole))
    finally:
        members.Free()
        whole.Free()
