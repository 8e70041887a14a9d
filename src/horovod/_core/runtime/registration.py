"""Adding and removing process sets, on which all ranks of the job must agree."""

from __future__ import annotations

from collections.abc import Iterable

from horovod._core.ops import Agreement
from horovod._core.runtime.process_sets import ProcessSet, check_process_set, engine_of, global_process_set
from horovod._core.runtime.session import current


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Register a set and return it. Every rank of the job must make the same call."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.mpi_comm is None:
        _agree("add_process_set", str(process_set.ranks))
        current().sets.add(process_set)
    else:
        _agree("add_process_set", "a communicator")
        current().sets.add_communicator(process_set)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Unregister a set, and say whether that was possible. Every rank of the job must make the same call."""
    check_process_set(process_set)
    if not (number := process_set.process_set_id):
        return False
    _agree("remove_process_set", str(process_set.ranks))
    if process_set._engine is not None and process_set._engine.communicator.devices.is_asynchronous:
        process_set._engine.wait_for_devices()
    current().sets.remove(number)
    return True


def _agree(kind: str, described: str) -> None:
    if not current().membership.is_provisional:  # A newcomer only repeats what the others did when they started.
        engine_of(global_process_set).run(Agreement(kind, {"the set": described}))
