"""Sending Python objects between the ranks of a process set."""

from __future__ import annotations

from typing import Any

import cloudpickle

from horovod._core.ops import AllgatherBytes
from horovod._core.runtime.process_sets import ProcessSet, engine_of, root_in
from horovod._core.transport import unpickle_on_own_gpu


def broadcast_object(value: Any, root_rank: int, name: str | None, process_set: ProcessSet) -> Any:
    engine = engine_of(process_set)
    rank, index = root_in(engine, root_rank)
    is_root = index == engine.communicator.rank
    data = cloudpickle.dumps(value) if is_root else b""
    parts = engine.run(
        AllgatherBytes(engine.communicator, "broadcast_object", data, name, {"the root rank": str(rank)})
    )
    return value if is_root else unpickle_on_own_gpu(parts[index])


def allgather_object(value: Any, name: str | None, process_set: ProcessSet) -> list[Any]:
    engine = engine_of(process_set)
    parts = engine.run(AllgatherBytes(engine.communicator, "allgather_object", cloudpickle.dumps(value), name, {}))
    return [unpickle_on_own_gpu(part) for part in parts]
