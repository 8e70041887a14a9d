"""The part of the elastic API that is the same for every framework."""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from horovod._checkpoints import Checkpointer, checkpointer_for
from horovod._core import Steps, commit_tracker, elastic, lifecycle, session
from horovod._errors import ArgumentError, HostsUpdatedInterrupt
from horovod.common._comparison import visibly_differ
from horovod.common._elastic_data import PerRank
from horovod.common._own_commits import OwnCommits
from horovod.common._resets import train_with_resets

__all__ = ["ObjectState", "PerRank", "State", "run_fn"]

_log = logging.getLogger(__name__)
_STATE_DICT_VERSION = 1


class State:
    """What an elastic job keeps when workers come and go. A subclass provides save(), restore() and sync().

    `bcast_object` and `get_rank` are the framework's broadcast_object() and rank().
    """

    _is_watching_hosts = False  # It is true only under `run`, which alone can handle HostsUpdatedInterrupt.
    _is_saved_afterwards = False
    _steps_at_commit = 0
    _commits = 0
    _has_synced = False
    _checkpointer: Checkpointer | None = None
    _is_running = False  # under `run`

    def __init__(self, bcast_object: Callable[..., Any], get_rank: Callable[[], int]) -> None:
        self._bcast_object, self._rank = bcast_object, get_rank
        self._reset_callbacks: list[Callable[[], object]] = []

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Have each function called when the ranks have changed, before the sync. A newcomer does not call them."""
        listed = list(callbacks) if isinstance(callbacks, Iterable) else None
        if listed is None or not all(map(callable, listed)):
            raise ArgumentError(f"register_reset_callbacks needs a list of functions, not {callbacks!r}.")
        self._reset_callbacks.extend(listed)

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """Save the state, then check_host_updates(). Every rank must call it.

        Between a backward pass and its step it saves nothing, because the state would count those samples as done while
        their gradients had not been applied.
        """
        if self._is_watching_hosts:
            elastic.confirm_results()
            self._prepare_commit()
        is_ready = self._is_between_steps()
        if self._checkpointer is not None and self._is_running:
            self._checkpointer.commit(self._save_as_commit, is_ready)
        elif is_ready:
            self._save_as_commit()
        if is_ready:
            self._commits += 1
            commit_tracker.is_unannounced = True
        elif Steps.taken != self._steps_at_commit:
            warnings.warn(
                "state.commit() saved nothing, because gradients are waiting for a step. Call it after "
                "optimizer.step(), or after optimizer.zero_grad() if they are not wanted.",
                stacklevel=2,
            )
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Raise HostsUpdatedInterrupt, on every rank, if workers are to come or go. Every rank must call it."""
        if self._is_watching_hosts and elastic.has_membership_changed(is_ready=self._is_between_steps()):
            self._prepare_reset()
            raise HostsUpdatedInterrupt

    def save(self) -> None:
        """Copy the state, without communicating."""
        raise NotImplementedError(f"{type(self).__name__} must define save().")

    def restore(self) -> None:
        """Go back to the last copy, without communicating."""
        raise NotImplementedError(f"{type(self).__name__} must define restore().")

    def sync(self) -> None:
        """Give every rank the present state of rank 0."""
        raise NotImplementedError(f"{type(self).__name__} must define sync().")

    def reset(self) -> None:
        """Called when the ranks have changed, before the reset callbacks."""

    def state_dict(self) -> dict[str, Any]:
        """The present state, which may share memory with it. It does not communicate."""
        raise NotImplementedError(f"{type(self).__name__} must define state_dict().")

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take on what state_dict() gave. It does not communicate, and is no commit."""
        raise NotImplementedError(f"{type(self).__name__} must define load_state_dict().")

    def _is_between_steps(self) -> bool:
        return True

    # Checkpoints. A class of the user's own goes to disk through its state_dict(), which is copied at each commit.

    def _has_own_state_dict(self) -> bool:
        return not _is_ours(type(self).state_dict)

    def _start_checkpoints(self) -> None:
        if self._checkpointer is None:
            self._checkpointer = checkpointer_for(self)
        is_exportable = self._has_own_state_dict() or (isinstance(self, ObjectState) and _is_ours(type(self).save))
        if self._checkpointer is not None and not is_exportable:
            raise ArgumentError(
                f"{type(self).__name__} has a save() of its own, so a checkpoint cannot know what it holds. Give it "
                "state_dict() and load_state_dict() too, or leave out --checkpoint-dir."
            )

    def _before_saving(self) -> None:
        if self._checkpointer is not None:
            self._checkpointer.before_saving()

    def _part_of_commit(self, is_first_rank: bool) -> dict[str, Any]:
        return self._committed_state_dict

    def _resume_shared(self, parts: list[dict[str, Any]]) -> None:
        type(self).load_state_dict(self, parts[0])

    def _resume_own(self, part: dict[str, Any]) -> None:
        type(self).load_state_dict(self, part)

    def _names_kept_by_rank(self) -> list[str]:
        return []

    def _values_to_compare(self) -> dict[str, Any]:
        """Copies of what should be the same on all ranks before the first sync."""
        return {}

    def _prepare_commit(self) -> None:
        """A collective before each save of an elastic job, for state that no single rank holds whole."""

    def _prepare_reset(self) -> None:
        """A collective before workers come or go, for the same."""

    def _align_own_values(self, has_rolled_back: bool) -> None:
        """A collective at the start of each generation, which takes PerRank values to the commit that rank 0 has."""

    def _sync_and_save(self) -> None:
        if self._checkpointer is None:
            self._sync_and_compare()
        else:
            self._checkpointer.sync(self._sync_and_compare)

    def _sync_and_compare(self) -> None:
        is_fresh = not self._has_synced and not (self._checkpointer and self._checkpointer.has_resumed)
        is_founder = lifecycle.was_in_first_generation or not elastic.is_elastic()
        before = self._values_to_compare() if is_fresh and is_founder and session.current().placement.rank else {}
        # A subclass may sync more after its base class has. If that part failed, a save by the base class would hold a
        # mix of two states, so the save is put off until all has been synced.
        self._is_saved_afterwards = True
        try:
            self.sync()
        finally:
            self._is_saved_afterwards = False
        self._has_synced = True
        if before:
            _warn_of_replaced(before, self._values_to_compare())
        if self._is_watching_hosts:
            elastic.confirm_results()
            self._prepare_commit()
        self._save_as_commit()

    def _save_as_commit(self) -> None:
        self._before_saving()
        self.save()
        if self._checkpointer is not None and self._has_own_state_dict():
            self._committed_state_dict = copy.deepcopy(type(self).state_dict(self))
        self._steps_at_commit, commit_tracker.missed = Steps.taken, 0


def _is_ours(method: Any) -> bool:
    return method.__module__.partition(".")[0] == "horovod"


def _warn_of_replaced(before: dict[str, Any], after: dict[str, Any]) -> None:
    if names := [f"state.{name}" for name in before if visibly_differ(before[name], after[name])]:
        _log.warning(
            "WARNING: rank %d started with its own %s, and the sync has replaced that with rank 0's. To keep a value "
            "apart, as for a place in the data or a random generator, wrap it in hvd.elastic.PerRank().",
            *(session.current().placement.rank, " and ".join(names)),
        )


class ObjectState(State):
    """Plain Python values, each an attribute named by its keyword.

    A restore or a sync writes into a list, dict or set that the state was made with, since the script may still hold
    it. It replaces any other value with a copy.
    """

    def __init__(self, bcast_object: Callable[..., Any], get_rank: Callable[[], int], **kwargs: Any) -> None:
        super().__init__(bcast_object, get_rank)
        self._refuse_taken_names(kwargs)
        self._per_rank = [name for name, value in kwargs.items() if isinstance(value, PerRank)]
        kwargs |= {name: kwargs[name].value for name in self._per_rank}
        self._own_commits = OwnCommits()
        self._saved_state = self._copy(kwargs)
        self._assign(kwargs)
        self._containers = {name: value for name, value in kwargs.items() if isinstance(value, list | dict | set)}

    def save(self) -> None:
        self._before_saving()
        self._saved_state = self._copy(self._present_values())

    def restore(self) -> None:
        self._write(self._copy(self._saved_state))

    def sync(self) -> None:
        if elastic.is_awaiting_sync():  # `run` will sync it together with the other ranks.
            return
        self._broadcast()
        if not self._is_saved_afterwards:
            self.save()

    def state_dict(self) -> dict[str, Any]:
        return {"version": _STATE_DICT_VERSION, "values": self._exported()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if not isinstance(state_dict, Mapping) or state_dict.get("version") != _STATE_DICT_VERSION:
            raise ArgumentError(
                "load_state_dict needs what a state's state_dict() gave, in this Roundel or an earlier."
            )
        self._refuse_other_names(state_dict["values"])
        self._import(state_dict["values"])

    def _refuse_other_names(self, values: Mapping[str, Any]) -> None:
        if (names := sorted(self._exported_names())) != sorted(values):
            raise ArgumentError(f"The state has {names}, and the saved one has {sorted(values)}.")

    def _exported_names(self) -> list[str]:
        return list(self._saved_state)

    def _exported(self) -> dict[str, Any]:
        return self._present_values()

    def _exported_commit(self, is_first_rank: bool) -> dict[str, Any]:
        return {name: value for name, value in self._saved_state.items() if is_first_rank or name in self._per_rank}

    def _merged(self, parts: list[dict[str, Any]]) -> dict[str, Any]:
        return parts[0]

    def _import(self, values: Mapping[str, Any], is_own_only: bool = False) -> None:
        """`is_own_only` leaves out whatever a sync would replace with rank 0's."""
        self._write(self._copy({name: values[name] for name in (self._per_rank if is_own_only else self._saved_state)}))

    def _part_of_commit(self, is_first_rank: bool) -> dict[str, Any]:
        return self._committed_state_dict if self._has_own_state_dict() else self._exported_commit(is_first_rank)

    def _resume_shared(self, parts: list[dict[str, Any]]) -> None:
        if self._has_own_state_dict():
            return super()._resume_shared(parts)
        self._refuse_other_names(parts[0])
        return self._import(self._merged(parts))

    def _resume_own(self, part: dict[str, Any]) -> None:
        return super()._resume_own(part) if self._has_own_state_dict() else self._import(part, is_own_only=True)

    def _names_kept_by_rank(self) -> list[str]:
        return self._per_rank

    def _own_values(self) -> dict[str, Any]:
        return self._copy({name: getattr(self, name) for name in self._per_rank})

    def _load_own_values(self, values: dict[str, Any]) -> None:
        self._write(self._copy({name: values[name] for name in self._per_rank}))

    def _prepare_commit(self) -> None:
        if self._names_kept_by_rank():
            self._own_commits.prepare(self._own_values())

    def _save_as_commit(self) -> None:
        super()._save_as_commit()
        self._own_commits.note_save()

    def _align_own_values(self, has_rolled_back: bool) -> None:
        if self._names_kept_by_rank() and (values := self._own_commits.at_roots_commit(has_rolled_back)):
            self._load_own_values(values)

    def _values_to_compare(self) -> dict[str, Any]:
        return self._copy(self._shared_values())

    def _broadcast(self) -> None:
        if shared := self._shared_values():
            self._write(self._bcast_object(shared))

    def _shared_values(self) -> dict[str, Any]:
        return {name: value for name, value in self._present_values().items() if name not in self._per_rank}

    def _present_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._saved_state}

    def _write(self, values: dict[str, Any]) -> None:
        values = dict(values)
        for name, held in self._containers.items():
            if held is getattr(self, name) and held is not values.get(name) and type(held) is type(values.get(name)):
                held.clear()
                (held.extend if isinstance(held, list) else held.update)(values[name])
                values[name] = held
        self._assign(values)

    def _assign(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def _copy(self, values: dict[str, Any]) -> dict[str, Any]:
        copies: dict[str, Any] = {}
        shared: dict[int, Any] = {}
        for name, value in values.items():
            try:
                copies[name] = copy.deepcopy(value, shared)
            except TypeError as error:
                raise ArgumentError(f"state.{name} cannot be copied ({error}). Keep it out of the state.") from error
        return copies

    def _refuse_taken_names(self, names: Iterable[str]) -> None:
        for name in names:
            # A value may hide these two methods, since states with such values are older than the methods.
            if callable(getattr(type(self), name, None)) and name not in ("state_dict", "load_state_dict"):
                raise ArgumentError(f"{name!r} is a method of {type(self).__name__}. Give the value another name.")


def run_fn(func: Callable[..., Any], reset: Callable[[], object]) -> Callable[..., Any]:
    """Build a framework's `run` decorator. `reset` is called each time that the ranks have met again."""
    if not callable(func):
        raise ArgumentError(f"hvd.elastic.run decorates a function, and got {func!r}.")

    @functools.wraps(func)
    def run(state: State, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(state, State):
            raise ArgumentError(
                "The first argument of a function under hvd.elastic.run must be an hvd.elastic.State, "
                f"not a {type(state).__name__}."
            )
        state._start_checkpoints()
        before = state._is_running, state._is_watching_hosts
        state._is_running, state._is_watching_hosts = True, elastic.is_elastic()
        try:
            with state._checkpointer.training() if state._checkpointer else contextlib.nullcontext():
                if elastic.is_elastic():
                    return train_with_resets(lambda: func(state, *args, **kwargs), state, reset)
                state._sync_and_save()
                return func(state, *args, **kwargs)
        finally:
            state._is_running, state._is_watching_hosts = before

    return run
