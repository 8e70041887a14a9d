"""Noticing gradients that wait for a step, for optimizers that see no backward pass by themselves.

Those are plain optimizers, as beside DDP or FSDP2, and the ones of Adasum and local SGD. A commit asks, since it must
not save a state that counts a batch as trained while its gradients have yet to be applied.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from horovod._core import progress, uncompiled
from horovod._torch_private import STEP_IS_HOOKED
from horovod.torch._gradients import has_nonzero
from horovod.torch._optimizer.arguments import parameters_of

_Hooks = dict[int, tuple[torch.Tensor, RemovableHandle]]  # by the parameter's id()


class UnusedGradients:
    def __init__(self) -> None:
        self.steps = 0  # Unlike progress.steps, it also counts under --no-watch and torch.compile.
        self._hooks: weakref.WeakKeyDictionary[Any, _Hooks] = weakref.WeakKeyDictionary()
        self._passed: dict[int, torch.Tensor] = {}  # Its keys are the id()s of optimizers with a pass since a step.
        self._is_counting = False

    def follow(self, optimizer: Any) -> None:
        """Hook the parameters that the optimizer trains now. One whose steps PyTorch does not report is left alone."""
        if not getattr(type(optimizer).step, STEP_IS_HOOKED, False):
            return
        if not self._is_counting:
            self._is_counting = True
            register_optimizer_step_post_hook(self.note_step)
            progress.step_listeners.append(self.note_step)
        if optimizer not in self._hooks:
            self._hooks[optimizer] = {}
            weakref.finalize(optimizer, self._remove_hooks, self._hooks[optimizer], id(optimizer))
        hooks = self._hooks[optimizer]
        trained = {id(parameter): parameter for parameter in parameters_of(optimizer) if parameter.requires_grad}
        for key in hooks.keys() - trained.keys():
            hooks.pop(key)[1].remove()
        note_pass = functools.partial(self._passed.__setitem__, id(optimizer))  # It runs no Python function.
        for key in trained.keys() - hooks.keys():
            hooks[key] = trained[key], trained[key].register_post_accumulate_grad_hook(note_pass)

    def forget(self, optimizer: Any) -> None:
        self._remove_hooks(self._hooks.get(optimizer, {}), id(optimizer))

    def _remove_hooks(self, hooks: _Hooks, optimizer_id: int) -> None:
        for _, handle in hooks.values():
            handle.remove()
        hooks.clear()
        self._passed.pop(optimizer_id, None)

    @uncompiled
    def note_step(self, *_: Any) -> None:
        """An optimizer has made or skipped a step. As in a GAN, the passes before it were made for that optimizer."""
        self._passed.clear()
        self.steps += 1

    def exist_for(self, optimizer: Any) -> bool:
        """Whether a pass has given this optimizer gradients that have been neither used nor cleared."""
        is_passed = id(optimizer) in self._passed
        return is_passed and not all(_is_cleared(parameter.grad) for parameter in parameters_of(optimizer))


def _is_cleared(gradient: Any) -> bool:
    """zero_grad(set_to_none=False) leaves zeros. Of a DTensor only this rank's shard is read."""
    return not has_nonzero([gradient.to_local() if hasattr(gradient, "to_local") else gradient])


unused_gradients = UnusedGradients()
