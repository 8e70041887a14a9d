"""Finding out whether an optimizer treats its tensors, and their elements, independently of each other."""

from __future__ import annotations

import collections
import copy
import inspect
from typing import Any

import torch
from torch import optim

from horovod._errors import ArgumentError
from horovod._torch_private import HOOKS_SUFFIX

_ELEMENTWISE = "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD SparseAdam".split()  # noqa: SIM905
_PER_TENSOR = ("Adafactor", "Muon")


def is_elementwise(optimizer: Any, kind: type) -> bool:
    """Raises ArgumentError unless it treats tensors independently. `kind` is the optimizer's own class."""
    if kind is getattr(optim, kind.__name__, None) and kind.__name__ in (*_ELEMENTWISE, *_PER_TENSOR):
        return kind.__name__ in _ELEMENTWISE
    closure = inspect.signature(kind.step).parameters.get("closure")  # type: ignore[attr-defined]
    if issubclass(kind, optim.LBFGS) or (closure is not None and closure.default is closure.empty):
        raise _refusal(kind, "calls its closure itself, with all the weights in place")
    try:
        whole, others_changed, rows_changed = (_trial(optimizer, kind, change) for change in ("", "others", "rows"))
    except Exception:  # it cannot run on made-up tensors, so its user's word must do
        return False
    if not torch.equal(whole, others_changed):
        raise _refusal(kind, "updates one tensor with the help of the others' gradients")
    return torch.equal(whole[:4], rows_changed)


def _refusal(kind: type, reason: str) -> ArgumentError:
    return ArgumentError(
        f"shard_state=True needs an optimizer that treats each tensor independently, and {kind.__name__} {reason}. "
        "Leave shard_state out."
    )


def _trial(optimizer: Any, kind: type, change: str) -> torch.Tensor:
    """Step a copy of the optimizer on two small tensors, and return the first.

    `change` takes away the other tensor, or the last rows of the first, as sharding would.
    """
    generator = torch.Generator().manual_seed(0)
    like: Any = {"generator": generator, "dtype": torch.float32, "device": "cpu"}
    values = torch.randn(4, 2, 8, 16, **like) * torch.tensor([1.0, 50.0], device="cpu").view(2, 1, 1)
    values = values[:, :1] if change == "others" else values[:, :, :4] if change == "rows" else values
    weights = [torch.nn.Parameter(each.clone()) for each in values[0]]
    groups = optimizer.param_groups
    replacements: dict[int, Any] = {id(group["params"]): [] for group in groups}
    replacements |= {id(each): weights[0] for group in groups for each in group["params"]}
    replacements |= {id(groups[0]["params"]): weights, id(optimizer.state): collections.defaultdict(dict)}
    trial: Any = object.__new__(kind)
    replacements[id(optimizer)] = trial
    # Hooks, and methods that others have put on the object, would act on the real optimizer.
    own = {name: value for name, value in vars(optimizer).items() if name not in ("_stepper", "_precision")}
    own = {name: type(value)() if name.endswith(HOOKS_SUFFIX) else value for name, value in own.items()}
    vars(trial).update(
        copy.deepcopy({name: value for name, value in own.items() if not hasattr(kind, name)}, replacements)
    )
    for group in trial.param_groups:
        group["lr"] = 0.1 if not group.get("lr", 1) else group.get("lr")  # a warm-up may have set it to zero
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for gradients in values[1:]:
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient.clone()
            trial.step()
    return weights[0].detach()
