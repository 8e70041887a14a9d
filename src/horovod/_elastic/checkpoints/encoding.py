"""Copying a state into a form that `torch.load(weights_only=True)` opens, and reading that back."""

from __future__ import annotations

import collections
import copy
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from horovod._core import own_gpu, unpickle_on_own_gpu
from horovod._errors import ArgumentError

_PICKLED = "roundel.pickled"  # the only key of a dict that stands for an object of the user's own
_SCALARS = (type(None), bool, int, float, str)
_DICTS = (dict, collections.OrderedDict, collections.Counter)


def encode(value: Any, previous: Any = None) -> Any:
    """Return a copy on the CPU. The tensors of `previous`, an earlier result, are overwritten and reused."""

    def copy_tensor(tensor: torch.Tensor, spare: torch.Tensor | None) -> torch.Tensor:
        return tensor.to("cpu", copy=True) if spare is None else spare.copy_(tensor)

    def pickle(other: Any) -> dict[str, torch.Tensor]:
        return {_PICKLED: torch.frombuffer(bytearray(cloudpickle.dumps(other)), dtype=torch.uint8)}

    return _convert(value, previous, copy_tensor, pickle)


def allocate(value: Any, previous: Any = None) -> tuple[Any, list[torch.Tensor]]:
    """Return something for encode() to reuse, and the tensors in it that are new. It reads no tensor's values."""
    new: list[torch.Tensor] = []

    def allocate_tensor(tensor: torch.Tensor, spare: torch.Tensor | None) -> torch.Tensor:
        if spare is None:
            spare = torch.empty_like(tensor, device="cpu")
            new.append(spare)
        return spare

    with torch.inference_mode(False):
        return _convert(value, previous, allocate_tensor, lambda _: None), new


def _convert(value: Any, previous: Any, on_tensor: Callable[..., Any], on_other: Callable[[Any], Any]) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is torch.Tensor and value.layout is torch.strided and not (value.is_quantized or value.requires_grad):
        fits = type(previous) is torch.Tensor and (previous.shape, previous.dtype) == (value.shape, value.dtype)
        return on_tensor(value, previous if fits else None)
    if kind in _DICTS and all(type(key) in _SCALARS for key in value):
        olds, copied = previous if isinstance(previous, dict) else {}, copy.copy(value)  # keeps a module's `_metadata`
        for key, item in value.items():
            copied[key] = _convert(item, olds.get(key), on_tensor, on_other)
        return copied
    if kind in (list, tuple):
        is_alike = type(previous) is kind and len(previous) == len(value)
        pairs = zip(value, previous if is_alike else [None] * len(value), strict=True)
        return kind(_convert(item, old, on_tensor, on_other) for item, old in pairs)
    return on_other(value)


def gpu_paths_in(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """Yield the keys that lead to each tensor which is on a GPU. A pickled object remembers that by itself."""
    if isinstance(value, torch.Tensor):
        if not value.is_cpu:
            yield path
    elif type(value) in (list, tuple) or (type(value) in _DICTS and all(type(key) in _SCALARS for key in value)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from gpu_paths_in(item, (*path, key))


def _moved_to_gpu(value: Any, path: Sequence[Any]) -> Any:
    if not path:
        return value.to(own_gpu())
    if type(value) is tuple:
        return tuple(_moved_to_gpu(list(value), path))
    value[path[0]] = _moved_to_gpu(value[path[0]], path[1:])
    return value


def is_trusted(status: os.stat_result) -> bool:
    """Whether a file is this user's, and nobody else can write it. Only then may a pickle in it be loaded."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def keep_trusted(file: int | str) -> None:
    """Leave a regular file writable by its owner alone, whatever the umask. `file` is a descriptor or a path."""
    mode = os.stat(file).st_mode
    if stat.S_ISREG(mode) and mode & (stat.S_IWGRP | stat.S_IWOTH):
        os.chmod(file, stat.S_IMODE(mode) & ~(stat.S_IWGRP | stat.S_IWOTH))


class StoredPart:
    """One rank's file of a checkpoint. Opening it runs no code."""

    def __init__(self, checkpoint: Path, rank: int, is_mapped: bool = False) -> None:
        """A part that `is_mapped` is read only where it is used, so no tensor of it may be kept."""
        self._path = checkpoint / f"rank-{rank}.pt"
        with open(self._path, "rb") as file:
            status = os.fstat(file.fileno())  # This is of the very file that is read, whatever is renamed meanwhile.
            source: Any = f"/proc/self/fd/{file.fileno()}" if is_mapped else file  # PyTorch maps only a path.
            self.encoded: dict[str, Any] = torch.load(source, weights_only=True, mmap=is_mapped)
        self._is_trusted = is_trusted(status)

    def decode(self, value: Any) -> Any:
        """Turn a piece of `encoded` back into the state's values. Dicts are changed in place."""
        if type(value) in (list, tuple):
            return type(value)(map(self.decode, value))
        if type(value) in _DICTS:
            if _PICKLED in value:
                return self._unpickle(value[_PICKLED])
            for key, item in value.items():
                value[key] = self.decode(item)
        return value

    def back_on_gpu(self, values: dict[str, Any]) -> dict[str, Any]:
        """In the part's decoded `values`, move the tensors that it lists as `on_gpu` to this rank's GPU."""
        for path in self.encoded.get("on_gpu", ()):
            _moved_to_gpu(values, path)
        return values

    def _unpickle(self, pickled: torch.Tensor) -> Any:
        if not self._is_trusted:
            raise UntrustedFileError(
                f"{self._path} holds a pickle, which can run any code, and the file is another user's or others can "
                "write it. If you trust it, copy the checkpoint so that you own it, and run `chmod -R go-w` on it."
            )
        data = bytearray(len(pickled))
        torch.frombuffer(data, dtype=torch.uint8).copy_(pickled)
        return unpickle_on_own_gpu(data)


class UntrustedFileError(ArgumentError):
    """A file holds a pickle that another user could have written."""
