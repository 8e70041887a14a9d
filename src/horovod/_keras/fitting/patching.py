"""Replacing an attribute of one of Keras's objects for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def replaced(target: Any, name: str, value: Any) -> Iterator[None]:
    """`owner` is a class or an instance. The attribute may be its own or inherited."""
    is_own, original = name in vars(target), vars(target).get(name)
    setattr(target, name, value)
    try:
        yield
    finally:
        if is_own:
            setattr(target, name, original)
        else:
            delattr(target, name)
