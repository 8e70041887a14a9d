"""The contents of a state of plain Python values, on which each framework's contents build."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from horovod._elastic.checkpoints import SettingsGroup, on_success
from horovod._elastic.contents import Contents, Values
from horovod._elastic.data import PerRank
from horovod._elastic.own_commits import OwnCommits
from horovod._errors import ArgumentError

if TYPE_CHECKING:
    from horovod._elastic.state import State


class ValueContents(Contents):
    """Each value is an attribute of the state."""

    def __init__(self, state: State, values: Values, broadcast_object: Callable[..., Any]) -> None:
        super().__init__(state)
        self._broadcast_object = broadcast_object
        self._per_rank = [name for name, value in values.items() if isinstance(value, PerRank)]
        values = values | {name: values[name].value for name in self._per_rank}
        self._own_commits = OwnCommits()
        self._saved = self._copy(values)
        self._assign(values)
        self._containers = {name: value for name, value in values.items() if isinstance(value, list | dict | set)}

    # What the state's public methods do.

    def save(self) -> None:
        copies = self._copy(self._present_values())
        on_success(lambda: setattr(self, "_saved", copies))

    def restore(self) -> None:
        self._write(self._copy(self._saved))

    def broadcast(self) -> None:
        shared = self._shared_values()
        if shared:
            self._write(self._broadcast_object(shared))

    def names(self) -> list[str]:
        return list(self._saved)

    def export(self) -> Values:
        return self._present_values()

    def load(self, values: Mapping[str, Any], is_own_only: bool = False) -> None:
        """`is_own_only` leaves out whatever a sync would replace with rank 0's."""
        names = self._per_rank if is_own_only else self._saved
        self._write(self._copy({name: values[name] for name in names if name in values}))

    # Commits and resets.

    def names_kept_by_rank(self) -> list[str]:
        return self._per_rank

    def values_to_compare(self) -> Values:
        return self._copy(self._shared_values())

    def prepare_commit(self) -> None:
        if self.names_kept_by_rank():
            self._own_commits.prepare(self._own_values())

    def note_commit(self) -> None:
        self._own_commits.note_save()

    def align_own_values(self, has_rolled_back: bool) -> None:
        if self.names_kept_by_rank() and (values := self._own_commits.at_roots_commit(has_rolled_back)):
            self._load_own_values(values)

    def _own_values(self) -> Values:
        return self._copy({name: getattr(self.state, name) for name in self._per_rank})

    def _load_own_values(self, values: Values) -> None:
        self._write(self._copy({name: values[name] for name in self._per_rank}))

    # Checkpoints.

    def settings_groups(self) -> list[SettingsGroup]:
        return [ValueSettings(self._shared_values, self._write)]

    def part_of_commit(self, is_first_rank: bool, with_copies: bool = False) -> Values:
        return {name: value for name, value in self._saved.items() if is_first_rank or name in self._per_rank}

    def resume_shared(self, parts: list[Values]) -> list[str]:
        names = self.names()
        if removed := sorted(parts[0].keys() - names):
            raise ArgumentError(f"The checkpoint has {', '.join(removed)}, and the state does not.")
        self.load(self._merged(parts))
        return [name for name in names if name not in parts[0]]

    def resume_own(self, part: Values) -> None:
        self.load(part, is_own_only=True)

    def load_weights(self, values: Values) -> None:
        self.load(values)

    def _merged(self, parts: list[Values]) -> Values:
        return parts[0]

    # The attributes.

    def _shared_values(self) -> Values:
        return {name: value for name, value in self._present_values().items() if name not in self._per_rank}

    def _present_values(self) -> Values:
        return {name: getattr(self.state, name) for name in self._saved}

    def _write(self, values: Values) -> None:
        values = dict(values)
        for name, held in self._containers.items():
            is_replaced = name in values and held is getattr(self.state, name) and held is not values[name]
            if is_replaced and type(held) is type(values[name]):
                held.clear()
                (held.extend if isinstance(held, list) else held.update)(values[name])
                values[name] = held
        self._assign(values)

    def _assign(self, values: Values) -> None:
        for name, value in values.items():
            setattr(self.state, name, value)

    def _copy(self, values: Values) -> Values:
        copies: Values = {}
        shared: dict[int, Any] = {}
        for name, value in values.items():
            try:
                copies[name] = copy.deepcopy(value, shared)
            except TypeError as error:
                raise ArgumentError(f"state.{name} cannot be copied ({error}). Keep it out of the state.") from error
        return copies


class ValueSettings(SettingsGroup):
    """The plain values as settings, for [Note: Changed settings]."""

    may_be_computed = True

    def __init__(self, read: Callable[[], dict[str, Any]], write: Callable[[dict[str, Any]], None]) -> None:
        self._read, self._write = read, write
        super().__init__("state")

    def read(self) -> dict[str, Any]:
        """An array is left out, since it holds a result and no setting, and may have a graph."""
        values = self._read().items()
        return {
            name: value for name, value in values if not getattr(value, "ndim", 0) and not hasattr(value, "grad_fn")
        }

    def write(self, key: str, value: Any) -> None:
        self._write({key: value})
