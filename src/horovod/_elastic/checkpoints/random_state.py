"""The global random generators of Python, NumPy and PyTorch, which a resumed job needs in order to repeat its bits."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch

from horovod._core import accelerator

_restored: dict[str, Any] | None = None  # what a checkpoint has just set, until the next commit


def capture_random_state() -> dict[str, Any]:
    global _restored
    _restored = None
    state: dict[str, Any] = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy_random := sys.modules.get("numpy.random"):
        kind, key, *rest = numpy_random.get_state()
        state["numpy"] = (kind, key.tolist(), *rest)
    if accelerator.is_initialized():
        state["cuda"] = accelerator.get_rng_state()
    return state


def restore_random_state(state: dict[str, Any] | None) -> None:
    """None stands for a state that is unknown, and changes nothing."""
    global _restored
    if state is None:
        return
    _restored = state
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if "numpy" in state:
        import numpy as np

        np.random.set_state(state["numpy"])
    if "cuda" in state and accelerator.is_available():
        accelerator.set_rng_state(state["cuda"])


def repeat_restore_of_random_state() -> None:
    """Call this before the first sample of an epoch that is resumed in its middle.

    A DataLoader draws a seed each time that it is iterated, which a job that never stopped did not do here.
    """
    global _restored
    restore_random_state(_restored)
    _restored = None


class SeededIndex(int):
    """The index of a sample, which seeds the global generators of a DataLoader's worker process as it arrives there.

    Such a worker starts afresh when a job resumes, so its random numbers must depend on the batch alone, and not on the
    batches before it. It unpickles a batch's indices just before it loads them, and gets plain ints.
    """

    seed: int

    def __new__(cls, index: int, seed: int) -> SeededIndex:
        self = super().__new__(cls, index)
        self.seed = seed
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_loader_process, (int(self), self.seed)


def _seed_loader_process(index: int, seed: int) -> int:
    if torch.utils.data.get_worker_info() is not None:
        random.seed(seed)
        torch.default_generator.manual_seed(seed % 2**64)
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed([seed % 2**32])  # With an int, NumPy would repeat PyTorch's bits.
    return index
