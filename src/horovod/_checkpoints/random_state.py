"""The global random generators of Python, NumPy and PyTorch, which a resumed job needs in order to repeat its bits."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch

_restored: dict[str, Any] | None = None  # what a checkpoint has just set, until the next commit


def capture_random_state() -> dict[str, Any]:
    global _restored
    _restored = None
    state: dict[str, Any] = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy_random := sys.modules.get("numpy.random"):
        kind, key, *rest = numpy_random.get_state()
        state["numpy"] = (kind, key.tolist(), *rest)
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def restore_random_state(state: dict[str, Any]) -> None:
    global _restored
    _restored = state
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if "numpy" in state:
        import numpy as np

        np.random.set_state(state["numpy"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])


def repeat_restore_of_random_state() -> None:
    """Call this before the first sample of an epoch that is resumed in its middle.

    A DataLoader draws a seed each time that it is iterated, which a job that never stopped did not do here.
    """
    global _restored
    if _restored is not None:
        restore_random_state(_restored)
    _restored = None
