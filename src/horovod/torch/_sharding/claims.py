"""Checking what the user has stated about an optimizer, as far as its state can contradict that."""

from __future__ import annotations

import enum
import numbers
from collections.abc import Sequence
from typing import Any

import torch

from horovod._core import hash_repr, hash_tensor
from horovod._torch_private import leaves_of

SHARED_STATE_DIFFERS = (
    "This optimizer cannot be sharded: what it keeps outside optimizer.state[parameter], in its groups or under other "
    "keys, differs between ranks. So it depends on the parameters that a rank steps, and a save would lose the other "
    "ranks' part. Leave shard_state out."
)


def not_elementwise(name: str) -> str:
    return (
        f'shard_state="elementwise" does not fit this optimizer: its state for {name!r} holds something that has '
        'neither the shape of the weights nor a single value. Pass shard_state="per_tensor".'
    )


def can_be_cut(state: Any, shape: Sequence[int]) -> bool:
    """Whether the state for weights of this shape is made of nothing but single values and tensors of that shape."""
    return all(
        leaf.numel() <= 1 or list(leaf.shape) == list(shape) if torch.is_tensor(leaf) else _is_plain_value(leaf)
        for leaf in leaves_of(state)
    )


def digest_of(value: Any) -> int:
    """A hash of nested tensors and plain values. Of any other object, only the type counts."""
    if isinstance(value, torch.Tensor):
        return hash_tensor(value.to_dense())
    if isinstance(value, dict):
        return hash_repr(sorted(map(digest_of, value.items())))
    if isinstance(value, list | tuple):
        return hash_repr(list(map(digest_of, value)))
    return hash_repr(value if _is_plain_value(value) else type(value).__name__)


def _is_plain_value(value: Any) -> bool:
    return isinstance(value, numbers.Number | str | enum.Enum | torch.dtype | torch.device | None)
