"""Remembering which GradScaler steps an optimizer, so that its scale can be copied with the optimizer's state."""

from __future__ import annotations

import weakref
from typing import Any

import torch

_scalers: weakref.WeakKeyDictionary[Any, weakref.ref[torch.amp.GradScaler]] = weakref.WeakKeyDictionary()


def note_scaler(optimizer: Any, scaler: torch.amp.GradScaler) -> None:
    _scalers[optimizer] = weakref.ref(scaler)


def scaler_of(optimizer: Any) -> torch.amp.GradScaler | None:
    reference = _scalers.get(optimizer)
    return None if reference is None else reference()
