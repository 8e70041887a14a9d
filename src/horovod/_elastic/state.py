"""The states that users hold, and the decorator that runs a training function on one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from horovod._core import elastic
from horovod._elastic.committer import Committer
from horovod._elastic.contents import Contents, Values
from horovod._elastic.resets import train_with_resets
from horovod._elastic.values import ValueContents
from horovod._errors import ArgumentError

_STATE_DICT_VERSION = 1


class State:
    """What an elastic job keeps when workers come and go. A subclass provides save(), restore() and sync().

    `bcast_object` and `get_rank` are the framework's broadcast_object() and rank().
    """

    checkpoint_name: str | int | None = None  # It names the state's folder of checkpoints, if a script has several.

    def __init__(self, bcast_object: Callable[..., Any], get_rank: Callable[[], int]) -> None:
        elastic.note_elastic_script()
        self._bcast_object, self._rank = bcast_object, get_rank
        self._reset_callbacks: list[Callable[[], object]] = []

    # These two are made at their first use, since a subclass need not call __init__().

    @functools.cached_property
    def _contents(self) -> Contents:
        return Contents(self)

    @functools.cached_property
    def _committer(self) -> Committer:
        return Committer(self._contents)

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
        self._committer.commit()
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Raise HostsUpdatedInterrupt, on every rank, if workers are to come or go. Every rank must call it."""
        self._committer.check_host_updates()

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


class ObjectState(State):
    """Plain Python values, each an attribute named by its keyword.

    A restore or a sync writes into a list, dict or set that the state was made with, since the script may still hold
    it. It replaces any other value with a copy.
    """

    _contents: ValueContents

    def __init__(self, bcast_object: Callable[..., Any], get_rank: Callable[[], int], **kwargs: Any) -> None:
        super().__init__(bcast_object, get_rank)
        for name in kwargs:
            if callable(getattr(type(self), name, None)):
                raise ArgumentError(f"{name!r} is a method of {type(self).__name__}. Give the value another name.")
        self._contents = self._make_contents(kwargs)
        self._committer = Committer(self._contents)

    def _make_contents(self, values: Values) -> ValueContents:
        return ValueContents(self, values, self._bcast_object)

    def save(self) -> None:
        self._committer.before_saving()
        self._contents.save()

    def restore(self) -> None:
        self._contents.restore()

    def sync(self) -> None:
        if elastic.is_awaiting_sync():  # `run` will sync it together with the other ranks.
            return
        self._contents.broadcast()
        if not self._committer.is_syncing:
            self.save()

    def state_dict(self) -> dict[str, Any]:
        return {"version": _STATE_DICT_VERSION, "values": self._contents.export()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if not isinstance(state_dict, Mapping) or state_dict.get("version") != _STATE_DICT_VERSION:
            raise ArgumentError(
                "load_state_dict needs what a state's state_dict() gave, in this Roundel or an earlier."
            )
        names, saved_names = sorted(self._contents.names()), sorted(state_dict["values"])
        if names != saved_names:
            raise ArgumentError(f"The state has {names}, and the saved one has {saved_names}.")
        self._contents.load(state_dict["values"])


def run_fn(func: Callable[..., Any], reset: Callable[[], object]) -> Callable[..., Any]:
    """Build a framework's `run` decorator. `reset` is called each time that the ranks have met again."""
    if not callable(func):
        raise ArgumentError(f"hvd.elastic.run decorates a function, and got {func!r}.")
    elastic.note_elastic_script()

    @functools.wraps(func)
    def run(state: State, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(state, State):
            raise ArgumentError(
                "The first argument of a function under hvd.elastic.run must be an hvd.elastic.State, "
                f"not a {type(state).__name__}."
            )

        committer = state._committer

        def train() -> Any:
            if elastic.is_elastic():
                try:
                    return train_with_resets(lambda: func(state, *args, **kwargs), committer, reset)
                except RuntimeError:
                    elastic.warn_if_default_group_is_fixed()
                    raise
            committer.sync_and_save()
            return func(state, *args, **kwargs)

        return committer.run(train)

    return run
