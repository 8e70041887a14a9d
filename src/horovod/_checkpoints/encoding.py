"""Copying a state into a form that `torch.load(weights_only=True)` opens, and turning that back into the state."""

from __future__ import annotations

import collections
import copy
import pickle
from typing import Any

import cloudpickle
import torch

_PICKLED = "roundel.pickled"  # the only key of a dict that stands for an object of the user's own
_SCALARS = (type(None), bool, int, float, str)
_DICTS = (dict, collections.OrderedDict, collections.Counter)


def encode(value: Any, previous: Any = None) -> Any:
    """Return a copy on the CPU. The tensors of `previous`, an earlier result, are overwritten and reused."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is torch.Tensor and value.layout is torch.strided and not (value.is_quantized or value.requires_grad):
        if type(previous) is torch.Tensor and (previous.shape, previous.dtype) == (value.shape, value.dtype):
            return previous.copy_(value)
        return value.to("cpu", copy=True)
    if kind in _DICTS and all(type(key) in _SCALARS for key in value):
        olds, copied = previous if isinstance(previous, dict) else {}, copy.copy(value)  # keeps a module's `_metadata`
        for key, item in value.items():
            copied[key] = encode(item, olds.get(key))
        return copied
    if kind in (list, tuple):
        is_alike = type(previous) is kind and len(previous) == len(value)
        return kind(map(encode, value, previous if is_alike else [None] * len(value)))
    return {_PICKLED: torch.frombuffer(bytearray(cloudpickle.dumps(value)), dtype=torch.uint8)}


def decode(value: Any) -> Any:
    """Dicts are changed in place."""
    if type(value) in (list, tuple):
        return type(value)(map(decode, value))
    if type(value) in _DICTS:
        if _PICKLED in value:
            torch.frombuffer(data := bytearray(len(value[_PICKLED])), dtype=torch.uint8).copy_(value[_PICKLED])
            return pickle.loads(data)
        for key, item in value.items():
            value[key] = decode(item)
    return value
