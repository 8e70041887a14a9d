"""What can be known of a data loader from the outside."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

# These libraries' samplers fix an epoch's order at its start, from the values that sampler_state() keeps.
_KNOWN_LIBRARIES = {"torch", "accelerate", "transformers", "lightning", "lightning_fabric", "pytorch_lightning"}
_ORDER_ATTRIBUTES = ("seed", "initial_seed", "epoch")


def _unwrapped(loader: Any) -> Any:
    """accelerate keeps PyTorch's loader inside its own."""
    return getattr(loader, "base_dataloader", loader)


def _samplers_in(owner: Any) -> Iterator[Any]:
    inner = [getattr(owner, name, None) for name in ("batch_sampler", "sampler")]
    inner.append(getattr(getattr(owner, "dataset", None), "_sampler", None))  # in Lightning's DistributedSamplerWrapper
    for sampler in inner:
        if sampler is not None and sampler is not owner:
            yield sampler
            yield from _samplers_in(sampler)


def _parts_of(loaders: Sequence[Any]) -> list[Any]:
    return [part for loader in map(_unwrapped, loaders) for part in (loader, *_samplers_in(loader))]


def is_stream(loader: Any) -> bool:
    loader = _unwrapped(loader)
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return True
    return loader.num_workers > 0 and not getattr(loader, "in_order", True)


def has_known_order(loaders: Sequence[Any]) -> bool:
    """Among several loaders, a short one begins again in the middle of an epoch, with a new order."""
    if len(loaders) != 1 or is_stream(loaders[0]):
        return False
    return all(type(part).__module__.partition(".")[0] in _KNOWN_LIBRARIES for part in _parts_of(loaders))


def has_persistent_workers(loader: Any) -> bool:
    return bool(getattr(_unwrapped(loader), "persistent_workers", False))


def start_persistent_workers(loaders: Sequence[Any]) -> None:
    """Starting them draws a random number, which a job that never stopped does only in its first pass."""
    for loader in filter(has_persistent_workers, loaders):
        iter(_unwrapped(loader))


def sampler_state(loaders: Sequence[Any]) -> list[dict[str, Any]]:
    states = []
    for part in _parts_of(loaders):
        attributes = getattr(part, "__dict__", {})
        states.append({name: attributes[name] for name in _ORDER_ATTRIBUTES if type(attributes.get(name)) is int})
        if isinstance(attributes.get("generator"), torch.Generator):
            states[-1]["generator"] = part.generator.get_state()
    return states


def restore_sampler_state(loaders: Sequence[Any], states: list[dict[str, Any]]) -> None:
    for part, state in zip(_parts_of(loaders), states, strict=False):
        for name, value in state.items():
            present = getattr(part, name, None)
            if isinstance(present, torch.Generator):
                present.set_state(value)
            elif type(present) is int:
                setattr(part, name, value)


def can_skip_without_loading(loaders: Sequence[Any]) -> bool:
    """A loader's processes have generators of their own, which only loading the same batches brings to their place."""
    loader = _unwrapped(loaders[0])
    return has_known_order(loaders) and loader.num_workers == 0 and loader.batch_sampler is not None


class _LaterBatches:
    def __init__(self, batch_sampler: Any, skipped: int) -> None:
        self._batch_sampler, self._skipped = batch_sampler, skipped

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch_sampler, name)

    def __len__(self) -> int:
        return len(self._batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._batch_sampler, self._skipped, None)


@contextlib.contextmanager
def skipping(loader: Any, batches: int) -> Iterator[None]:
    """A pass that begins in this block leaves out its first batches."""
    if not batches:
        yield
        return
    attributes = vars(_unwrapped(loader))  # A DataLoader refuses an assignment to this attribute.
    original = attributes["batch_sampler"]
    attributes["batch_sampler"] = _LaterBatches(original, batches)
    try:
        yield
    finally:
        attributes["batch_sampler"] = original
