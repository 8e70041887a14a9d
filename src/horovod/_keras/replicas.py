"""What a checkpoint keeps of each rank's own values in variables that a sync takes from rank 0.

A variable that no optimizer trains, such as BatchNormalization's statistics, follows each rank's own rows.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from horovod._core import hash_tensor
from horovod._keras import variables
from horovod._keras.arrays import to_portable, to_torch

_MOST_BYTES_ALWAYS_KEPT = 1 << 16


class Replica:
    """Its variables go by their index in the state. A large one is left out while it is unchanged, as if frozen."""

    def __init__(self) -> None:
        self._hashes_at_sync: dict[int, int] = {}

    def note_sync(self, untrained: Mapping[int, Any]) -> None:
        values = ((index, variables.copy_of(variable)) for index, variable in untrained.items())
        self._hashes_at_sync = {
            index: _hash(value) for index, value in values if value.nbytes > _MOST_BYTES_ALWAYS_KEPT
        }

    def committed(self, untrained: Mapping[int, Any], snapshot: Sequence[tuple[Any, Any]]) -> dict[int, Any]:
        values = {index: snapshot[index][1] for index in untrained}
        return {index: to_portable(value) for index, value in values.items() if not self._is_unchanged(index, value)}

    def _is_unchanged(self, index: int, value: Any) -> bool:
        return index in self._hashes_at_sync and self._hashes_at_sync[index] == _hash(value)


def _hash(value: Any) -> int:
    return hash_tensor(to_torch(value))
