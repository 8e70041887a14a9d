"""The part of the elastic API that is the same for every framework."""

from __future__ import annotations

import copy
import functools
import logging
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from horovod._core import Agreement, Steps, commit_tracker, elastic, engine_of, global_process_set, session
from horovod._errors import ArgumentError, HorovodInternalError, HostsUpdatedInterrupt

__all__ = ["ObjectState", "State", "run_fn"]

_log = logging.getLogger(__name__)
_MOST_ATTEMPTS_WITHOUT_PROGRESS = 5
_UNSYNCED = (
    "WARNING: rank 0 was lost before it had shared its state, so a checkpoint that it alone loaded is NOT in use. "
    "Load the checkpoint on every rank to be safe from this. Training starts from another worker's own state"
)


class State:
    """What an elastic job keeps when workers come and go. A subclass provides save(), restore() and sync().

    `bcast_object` and `get_rank` are the framework's broadcast_object() and rank().
    """

    _is_watching_hosts = False  # It is true only under `run`, which alone can handle HostsUpdatedInterrupt.
    _is_saved_afterwards = False
    _steps_at_commit = 0
    _commits = 0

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
        if self._is_between_steps():
            self._save_as_commit()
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

    def _is_between_steps(self) -> bool:
        return True

    def _prepare_commit(self) -> None:
        """A collective before each save of an elastic job, for state that no single rank holds whole."""

    def _prepare_reset(self) -> None:
        """A collective before workers come or go, for the same."""

    def _sync_and_save(self) -> None:
        # A subclass may sync more after its base class has. If that part failed, a save by the base class would hold a
        # mix of two states, so the save is put off until all has been synced.
        self._is_saved_afterwards = True
        try:
            self.sync()
        finally:
            self._is_saved_afterwards = False
        if self._is_watching_hosts:
            elastic.confirm_results()
            self._prepare_commit()
        self._save_as_commit()

    def _save_as_commit(self) -> None:
        self.save()
        self._steps_at_commit, commit_tracker.missed = Steps.taken, 0


class ObjectState(State):
    """Plain Python values, each an attribute named by its keyword.

    A restore or a sync writes into a list, dict or set that the state was made with, since the script may still hold
    it. It replaces any other value with a copy.
    """

    def __init__(self, bcast_object: Callable[..., Any], get_rank: Callable[[], int], **kwargs: Any) -> None:
        super().__init__(bcast_object, get_rank)
        self._refuse_taken_names(kwargs)
        self._saved_state = self._copy(kwargs)
        self._assign(kwargs)
        self._containers = {name: value for name, value in kwargs.items() if isinstance(value, list | dict | set)}

    def save(self) -> None:
        self._saved_state = self._copy(self._present_values())

    def restore(self) -> None:
        self._write(self._copy(self._saved_state))

    def sync(self) -> None:
        if elastic.is_awaiting_sync():  # `run` will sync it together with the other ranks.
            return
        self._broadcast()
        if not self._is_saved_afterwards:
            self.save()

    def _broadcast(self) -> None:
        if self._saved_state:
            self._write(self._bcast_object(self._present_values()))

    def _present_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._saved_state}

    def _write(self, values: dict[str, Any]) -> None:
        values = dict(values)
        for name, held in self._containers.items():
            if held is getattr(self, name) and held is not values[name] and type(held) is type(values[name]):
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
            if callable(getattr(type(self), name, None)):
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
        if not elastic.is_elastic():
            state._sync_and_save()
            return func(state, *args, **kwargs)
        was_watching, state._is_watching_hosts = state._is_watching_hosts, True
        try:
            return _train_with_resets(lambda: func(state, *args, **kwargs), state, reset)
        finally:
            state._is_watching_hosts = was_watching

    return run


_has_state = False  # This worker has been in the first generation, or has completed a sync.


class _RetryLimit:
    """Ends a job whose error comes back after every reset, though no worker was lost and training has not moved on."""

    def __init__(self, state: State) -> None:
        self._state, self._failures = state, 0
        self._workers: list[int] = []
        self._commits, self._steps = state._commits, Steps.taken

    def count(self, error: HorovodInternalError) -> None:
        state, workers = self._state, list(session.current().membership.workers)
        # One commit with no step before it may only be the first line of the loop.
        has_progressed = state._commits - self._commits > 1 or state._steps_at_commit > self._steps
        self._failures = self._failures + 1 if workers == self._workers and not has_progressed else 1
        self._workers, self._commits, self._steps = workers, state._commits, Steps.taken
        if self._failures == _MOST_ATTEMPTS_WITHOUT_PROGRESS:
            raise RuntimeError(
                f"Training failed {self._failures} times in a row with the same workers and no progress, so another "
                f"reset would not help. The last error was: {error}"
            ) from None


def _train_with_resets(train: Callable[[], Any], state: State, reset: Callable[[], object]) -> Any:
    global _has_state
    _has_state |= session.was_in_first_generation
    # Save now, since a checkpoint may have been loaded after the state was made, and the first sync may fail.
    state._save_as_commit()
    if elastic.is_newcomer():
        session.renew(_has_state)
    is_reset, loss = False, None
    has_roots_state = session.current().placement.rank == 0
    retries = _RetryLimit(state)
    while True:
        try:
            if is_reset:
                # The old engines close first, so that nothing in flight writes over what is restored.
                session.renew(_has_state)
                if loss is None:
                    state.save()  # check_host_updates() does not save, and the sync may still fail.
                else:
                    _roll_back(state, loss, has_roots_state)
                reset()
                with elastic.resetting():
                    state.on_reset()
            state._sync_and_save()
            _has_state = has_roots_state = True
            result = train()
            elastic.confirm_results()
            # Wait for all ranks, since one that had exited would be missing if the others had to roll back.
            engine_of(global_process_set).run(Agreement("return from hvd.elastic.run", {}))
            return result
        except HorovodInternalError as error:
            retries.count(error)
            is_reset, loss = True, str(error)
        except HostsUpdatedInterrupt:
            is_reset, loss = True, None
            commit_tracker.missed = 0  # This rank goes on from its present state, so it has missed no commit.


def _roll_back(state: State, loss: str, has_roots_state: bool) -> None:
    if session.current().placement.rank == 0:
        text = "going back to the last commit" if has_roots_state else _UNSYNCED
        _log.warning("%s, since %s", text, loss)
    state.restore()
