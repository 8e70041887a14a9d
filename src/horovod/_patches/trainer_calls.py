"""What the patches that make train() and fit() recover have in common. See [Note: Ready to recover]."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from horovod._core import parents_placement, session
from horovod._patches.other_trainers import checkpoint_folder, job_size
from horovod._patches.wrapping import wrap

_log = logging.getLogger(__name__)


class Call:
    """One call of train() or fit() that keeps checkpoints.

    While it lasts, its methods stand in for some of the framework's. Each gets `proceed`, which is the original.
    """

    present: Call | None = None

    def owns(self, part: Any) -> bool:
        """Whether this object of the framework's belongs to the trainer, and not to another that a hook has made."""
        raise NotImplementedError

    @contextlib.contextmanager
    def lasting(self) -> Iterator[None]:
        Call.present = self
        try:
            yield
        finally:
            Call.present = None


def folder_for(ranks: int) -> Path | None:
    """The folder for a call by a trainer with this many ranks, or None if it is to keep no checkpoints."""
    if (folder := checkpoint_folder()) is None or Call.present is not None or parents_placement() is not None:
        return None
    if session.Session.running_checkpointers:  # The call is under hvd.elastic.run, whose state keeps the checkpoints.
        return None
    if ranks != job_size():
        _log.warning("WARNING: a trainer that has %d of the job's %d ranks keeps no checkpoints", ranks, job_size())
        return None
    return Path(folder)


def divert(owner: Any, name: str, stand_in: Callable[..., Any]) -> None:
    """Have a method of a Call stand in for a method or a property of the framework's class."""

    def choose(original: Any, part: Any, *arguments: Any, **options: Any) -> Any:
        if Call.present is None or not Call.present.owns(part):
            return original(part, *arguments, **options)
        return stand_in(Call.present, functools.partial(original, part), *arguments, **options)

    if isinstance(attribute := getattr(owner, name), property):
        setattr(owner, name, property(functools.partial(choose, attribute.fget)))
    else:
        wrap(owner, name, choose)
