"""Noticing a hook of the script's that clips a parameter's gradient, since a hook sees only this rank's part.

A hook may have side effects, so it is never called with test values. One of its real calls is watched instead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from horovod._control.health import mistakes
from horovod._torch_private import gradient_hooks_of, is_alias_of, leaves_of
from horovod.torch._gradients import ParameterState, TrackedOptimizer

# The functions from which clipping and normalizing are built, without the underscore of their in-place forms.
_NOT_LINEAR = {
    "abs", "amax", "amin", "clamp", "clamp_max", "clamp_min", "clip", "ge", "gt", "hardtanh", "le", "linalg_norm",
    "linalg_vector_norm", "lt", "max", "maximum", "min", "minimum", "norm", "normalize", "pow", "renorm", "rsqrt",
    "sgn", "sign", "sqrt", "square", "std", "tanh", "var",
}  # fmt: skip
# These take only the shape, dtype or device of the arguments after their first.
_CONVERSIONS = {"expand_as", "reshape_as", "to", "type_as", "view_as"}


class _DataFlow(TorchFunctionMode):
    """Records which tensors are computed from a gradient, and which of those through a function that is not linear."""

    def __init__(self, gradient: torch.Tensor) -> None:
        super().__init__()
        self.derived = {id(gradient): gradient}  # The tensors are kept, so that their ids stay unique.
        self.clipped_by: dict[int, str] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_").removeprefix("foreach_")
        if name.endswith("_like") or name.startswith("new_"):
            return result
        read = args[:1] if name in _CONVERSIONS else (args, kwargs)
        if inputs := [id(leaf) for leaf in leaves_of(read) if id(leaf) in self.derived]:
            causes = [self.clipped_by[key] for key in inputs if key in self.clipped_by]
            # An assignment to items, and in some releases a foreach function that works in place, returns nothing.
            is_in_place = result is None and (name == "setitem" or isinstance(next(iter(args), None), list | tuple))
            for output in filter(torch.is_tensor, leaves_of(args[0] if is_in_place else result)):
                self.derived[id(output)] = output
                if causes or name in _NOT_LINEAR:
                    self.clipped_by[id(output)] = causes[0] if causes else name
        return result

    def cause_of(self, gradient: torch.Tensor) -> str | None:
        """Any tensor with the same memory counts, since an edit may be made through `.data` or a view."""
        aliases = [key for key, tensor in self.derived.items() if is_alias_of(tensor, gradient)]
        return next((self.clipped_by[key] for key in aliases if key in self.clipped_by), None)


def watch_next_call(tracked: TrackedOptimizer) -> None:
    """Watch the next call of each of the script's hooks. One that clips makes the optimizer's next step() raise."""
    for state in tracked.states:
        own_keys = {handle.id for handle in state.hooks.values()}
        for hooks, is_after_accumulation in gradient_hooks_of(state.parameter()):
            for key in hooks.keys() - own_keys:
                if not str(getattr(hooks[key], "__module__", "")).startswith("horovod."):
                    hooks[key] = _watched(hooks, key, is_after_accumulation, state)


def _watched(hooks: dict[int, Any], key: int, is_after_accumulation: bool, state: ParameterState) -> Callable[..., Any]:
    hook = hooks[key]

    @torch.compiler.disable
    def watch(argument: torch.Tensor) -> Any:
        hooks[key] = hook
        gradient = argument.grad if is_after_accumulation else argument
        if gradient is None:
            return hook(argument)
        with _DataFlow(gradient) as flow:
            result = hook(argument)
        final = argument.grad if is_after_accumulation else argument if result is None else result
        if isinstance(final, torch.Tensor) and (cause := flow.cause_of(final)):
            state.optimizer.refusal = (
                f"has a hook on {state.name!r} that changes its gradient with {cause}(). A hook sees only this rank's "
                "part of the gradient, so the weights would not be those of one process. Edit the gradients after "
                f"backward() instead, as clip_grad_norm_() does. {mistakes.HOW_TO_TURN_OFF}"
            )
        return result

    return torch.utils.hooks.unserializable_hook(watch)
