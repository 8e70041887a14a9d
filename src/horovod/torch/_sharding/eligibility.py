"""Which optimizers may be sharded: PyTorch's own, and those whose user states how they work."""

from __future__ import annotations

from typing import Any

from torch import optim

from horovod._errors import ArgumentError
from horovod.torch._optimizer import inner_optimizers, takes_hooks

ELEMENTWISE, PER_TENSOR = "elementwise", "per_tensor"

_ELEMENTWISE_NAMES = (
    "Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD", "SparseAdam",
)  # fmt: skip
_PER_TENSOR_NAMES = ("Adafactor", "Muon")  # Earlier releases of PyTorch lack them.
_NATURES = {getattr(optim, name): ELEMENTWISE for name in _ELEMENTWISE_NAMES}
_NATURES |= {getattr(optim, name): PER_TENSOR for name in _PER_TENSOR_NAMES if hasattr(optim, name)}


def is_known(kind: type) -> bool:
    """Whether this is one of PyTorch's own classes that can be sharded. A subclass may step in any other way."""
    return kind in _NATURES


def nature_of(optimizer: Any, shard_state: bool | str) -> str:
    """Return ELEMENTWISE or PER_TENSOR, or raise ArgumentError if the optimizer must not be sharded."""
    kind = getattr(optimizer, "_undistributed", type(optimizer))
    if shard_state not in (True, ELEMENTWISE, PER_TENSOR):
        raise ArgumentError(f'shard_state must be False, True, "{ELEMENTWISE}" or "{PER_TENSOR}", not {shard_state!r}.')
    obstacle = _obstacle(optimizer, kind)
    if obstacle:
        raise ArgumentError(f"{kind.__name__} cannot be sharded, because it {obstacle}. Leave shard_state out.")
    if isinstance(shard_state, str):
        if shard_state == ELEMENTWISE and _NATURES.get(kind) == PER_TENSOR:
            raise ArgumentError(f"{kind.__name__} needs each tensor whole. Pass shard_state=True.")
        return shard_state
    if not is_known(kind):
        raise ArgumentError(
            f"shard_state=True knows only PyTorch's own optimizers, and {kind.__module__}.{kind.__name__} is not one. "
            f'Pass shard_state="{ELEMENTWISE}" if it updates each element from that element\'s own gradient and '
            f'state, or "{PER_TENSOR}" if it needs a whole tensor but no other. If it uses anything of all tensors, '
            "such as a global norm or an estimated step size, leave shard_state out."
        )
    return _NATURES[kind]


def _obstacle(optimizer: Any, kind: Any) -> str | None:
    """What rules sharding out, whatever the user states."""
    if issubclass(kind, optim.LBFGS):
        return "calls its closure itself, with all the weights in place"
    if inner_optimizers(optimizer):
        return "wraps another optimizer, which has state of its own"
    if not takes_hooks(optimizer):
        return "has not called the constructor of torch.optim.Optimizer"
    if callable(getattr(kind, "eval", None)):
        return "has an eval() method, which would see only one rank's share of the state"
    for name in ("state_dict", "load_state_dict"):
        if getattr(kind, name) is not getattr(optim.Optimizer, name):
            return f"has a {name}() of its own, which would see only one rank's share of the state"
    return None
