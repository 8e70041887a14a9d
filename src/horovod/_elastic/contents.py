"""What a state holds, as its commits, resets and checkpoints see it. Each framework has a subclass."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from horovod._errors import ArgumentError

if TYPE_CHECKING:
    from horovod._elastic.checkpoints import SettingsGroup
    from horovod._elastic.state import State

Values = dict[str, Any]  # by the state's names


class Contents:
    """This base class knows nothing of its state, as for a State of the user's own."""

    def __init__(self, state: State) -> None:
        # Without a cycle, a state's copies of the model are freed as soon as the script drops the state.
        self._state = weakref.ref(state)

    @property
    def state(self) -> Any:
        return self._state()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_state": self.state}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _state=weakref.ref(attributes["_state"]))

    # Commits and resets.

    def is_between_steps(self) -> bool:
        """Whether no gradient is waiting for a step."""
        return True

    def has_unsaved_step(self) -> bool:
        """Whether the last commit was followed by a step that progress.steps may not count."""
        return False

    def names_kept_by_rank(self) -> list[str]:
        return []

    def values_to_compare(self) -> Values:
        """Copies of what should be the same on all ranks before the first sync."""
        return {}

    def prepare_commit(self) -> None:
        """A collective before each save of an elastic job, for state that no single rank holds whole."""

    def note_commit(self) -> None:
        """The state's save() has succeeded."""

    def prepare_reset(self) -> None:
        """A collective before workers come or go, for state that no single rank holds whole."""

    def check_reset(self, loss: str | None) -> None:
        """Raise if the state cannot follow a change of ranks. `loss` is its cause, or None if hosts come or go."""

    def align_own_values(self, has_rolled_back: bool) -> None:
        """A collective at the start of each generation, which takes PerRank values to the commit that rank 0 has."""

    # Checkpoints. Another thread reads a commit while training goes on, so that must read no live value.

    def start_checkpoints(self) -> None:
        """From now on, commits go to disk."""

    def settings_groups(self) -> list[SettingsGroup]:
        return []

    def replica_of_commit(self, is_first_rank: bool) -> Values:
        """What training lets differ between ranks, such as buffers, and a sync would replace with rank 0's."""
        return {}

    def resume_replica(self, replica: Values, is_shared: bool = False) -> None:
        """`is_shared` takes only what rank 0 then sends to all, since the job may have another size."""

    def part_of_commit(self, is_first_rank: bool, with_copies: bool = False) -> Values:
        """This rank's values in the last commit. `with_copies` adds the other ranks' shards that it has a copy of."""
        raise NotImplementedError

    def names_that_keep_their_devices(self) -> list[str]:
        """The values that load tensors from the CPU onto the right device by themselves, as a model does."""
        return []

    def ranks_in_commit(self) -> list[int] | None:
        """The ranks whose shards this rank has, or None if it has all of the shared state."""
        return None

    def weights(self, values: Mapping[str, Any] | None = None) -> dict[str, torch.Tensor]:
        """The trainable tensors of these stored values, or of the live state. Each key begins with a value's name."""
        return {}

    def values_but_weights(self) -> Any:
        """A copy, to tell later whether the job has changed anything."""
        return self.values_to_compare()

    def resume_shared(self, parts: list[Values]) -> list[str]:
        """Load what all ranks share, from every part, rank 0's first. Return the names that the parts lack."""
        raise NotImplementedError

    def is_sharded(self) -> bool:
        """Whether every rank must give all parts of a checkpoint to resume_shards(), since none may hold the whole."""
        return False

    def resume_shards(self, parts: list[Values]) -> None:
        raise NotImplementedError

    def resume_own(self, part: Values) -> None:
        raise NotImplementedError

    def load_weights(self, values: Values) -> None:
        raise NotImplementedError


class StateDictContents(Contents):
    """A state whose class has a state_dict() of its own goes to disk through that. `inner` is its other contents."""

    def __init__(self, inner: Contents, is_elastic: bool) -> None:
        super().__init__(inner.state)
        self._inner, self._is_elastic = inner, is_elastic
        self.committed: Values = {}  # a copy of state_dict() at the last commit

    def names_kept_by_rank(self) -> list[str]:
        return self._inner.names_kept_by_rank()

    def settings_groups(self) -> list[SettingsGroup]:
        return self._inner.settings_groups()

    def replica_of_commit(self, is_first_rank: bool) -> Values:
        return self._inner.replica_of_commit(is_first_rank)

    def resume_replica(self, replica: Values, is_shared: bool = False) -> None:
        self._inner.resume_replica(replica, is_shared)

    def part_of_commit(self, is_first_rank: bool, with_copies: bool = False) -> Values:
        return self.committed

    def ranks_in_commit(self) -> list[int] | None:
        """Each rank keeps its own state_dict(), which another's replaces only when an elastic job loses a rank."""
        return None if self._is_elastic else []

    def weights(self, values: Mapping[str, Any] | None = None) -> dict[str, torch.Tensor]:
        """Nothing says which tensors of a user's state_dict() are weights, so all count that have several elements."""
        return dict(_tensors_in(self.state.state_dict() if values is None else values))

    def values_but_weights(self) -> Any:
        return copy.deepcopy(self.state.state_dict(), dict.fromkeys(map(id, self.weights().values())))

    def resume_shared(self, parts: list[Values]) -> list[str]:
        self.state.load_state_dict(parts[0])
        return []

    def resume_own(self, part: Values) -> None:
        self.state.load_state_dict(part)

    def load_weights(self, values: Values) -> None:
        name = type(self.state).__name__
        raise ArgumentError(f"{name} has a state_dict() of its own, so its weights cannot be picked out.")


def _tensors_in(value: Any, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 1:
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors_in(item, f"{path}{key}/")
