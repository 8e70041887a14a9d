"""Which environment variables a spare's imports have read. See [Note: Spares]."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from horovod import _variables

# These lead to one attempt of the job. A spare has no real values for them, so it cannot join the job that is running.
OF_AN_ATTEMPT = frozenset(
    {_variables.COORDINATOR, _variables.SECRET, _variables.JOB, _variables.RESTART_COUNT, "MASTER_PORT"}
)
# A spare has these from a running worker, and may be called with others. No other variable may differ, because compiled
# code can read one unseen, as it does OMP_NUM_THREADS.
OF_A_PLACE = frozenset(
    {f"HOROVOD_{scope}{number}" for scope in ("", "LOCAL_", "CROSS_") for number in ("RANK", "SIZE")}
    | {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "ROUNDEL_ELASTIC_WORKER"}
)
# These modules go through all variables, and are known to keep only those with a prefix of their own.
_SIFTERS = frozenset({"tqdm.utils", "fsspec.config"})
_MAPPING_MODULES = frozenset({__name__, "os", "collections.abc", "_collections_abc"})


class VariableWatch:
    """Watches os.environ and os.environb until `stop`. A spare is always called with the same names that it has now."""

    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        self._refuse = refuse
        self._used: set[str] = set()
        self._plain = plain = type(os.environ)
        note = self._note

        class Watched(plain):  # type: ignore[valid-type,misc]
            def __getitem__(self, name: Any) -> Any:
                note(name)
                return super().__getitem__(name)

            def __setitem__(self, name: Any, value: Any) -> None:
                note(name)
                super().__setitem__(name, value)

            def __delitem__(self, name: Any) -> None:
                note(name)
                super().__delitem__(name)

            def __contains__(self, name: Any) -> bool:
                return self.encodekey(name) in self._data

        for mapping in _mappings():
            mapping.__class__ = Watched

    def stop(self) -> None:
        for mapping in _mappings():
            mapping.__class__ = self._plain

    def apply(self, changes: Mapping[str, str]) -> None:
        """Set the variables that differ for the worker, or refuse if the imports have used one of them."""
        if stale := sorted(self._used.intersection(changes)):
            self._refuse(f"its imports have read {stale[0]}, which has changed")
        os.environ.update(changes)

    def _note(self, key: Any) -> None:
        name = os.fsdecode(key) if isinstance(key, bytes) else key
        if name not in OF_AN_ATTEMPT and name not in OF_A_PLACE:
            return
        frame = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__") in _MAPPING_MODULES:
            frame = frame.f_back
        if (reader := frame.f_globals.get("__name__")) in _SIFTERS:
            return
        if name in OF_AN_ATTEMPT:
            self._refuse(f"{reader} reads {name} as it is imported")
        self._used.add(name)


def _mappings() -> list[Any]:
    return [os.environ, os.environb]
