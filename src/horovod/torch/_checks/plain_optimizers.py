"""Counting the steps of plain optimizers, until the process makes a DistributedOptimizer.

The count reveals a Horovod script that never reduces its gradients. See [Note: Checks].
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from horovod._control.health import mistakes
from horovod._core import Engine, Operation, is_initialized, session
from horovod._watch import steps as watched_steps

_UNREDUCED_STEPS = 200
_COMBINING_KINDS = ("reduce", "gather", "alltoall")  # A script can average by hand with any of these operations.
_OWN_NAMES = ("optimizer.", "elastic.", "join.", "checkpoint")  # These begin the names of Roundel's own exchanges.
_UNREDUCED_FIX = "Wrap the optimizer: optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())."
_kinds_run: set[str] = set()


def has_made_distributed_optimizer() -> bool:
    return _UnwrappedSteps.is_over


def stop_counting() -> None:
    """Call this when the process makes a DistributedOptimizer."""
    _unwrapped_hook.remove()
    watched_steps.stop_counting()
    Engine.listeners = [listener for listener in Engine.listeners if listener is not _note_operation]
    _UnwrappedSteps.is_over = True


def _note_operation(operation: Operation) -> None:
    is_roundels = operation.kind == "allgather_object" and str(operation.name).startswith(_OWN_NAMES)
    if not is_roundels:
        _kinds_run.add(operation.kind)


class _UnwrappedSteps:
    """Counts the steps of plain optimizers, until the process makes its first DistributedOptimizer."""

    taken = 0
    is_over = False

    @classmethod
    def count(cls, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling() or not is_initialized():
            return
        cls.taken += 1
        if cls.taken != _UNREDUCED_STEPS or (dist.is_available() and dist.is_initialized()):
            return
        current = session.current()
        has_combined = any(part in kind for kind in _kinds_run.copy() for part in _COMBINING_KINDS)
        if current.samples is not None and not has_combined:
            steps = cls.taken, cls.taken
            current.samples.send(mistakes.UNREDUCED, "", current.placement.size, steps, {}, _UNREDUCED_FIX)


_unwrapped_hook = register_optimizer_step_post_hook(_UnwrappedSteps.count)
Engine.listeners.append(_note_operation)
