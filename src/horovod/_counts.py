"""Checking an argument that counts something."""

from __future__ import annotations

import contextlib
import operator
from typing import Any

from horovod._errors import ArgumentError


def whole_count(value: Any, argument: str, least: int = 1) -> int:
    """Return a plain int for any integer, NumPy's and a tensor's included."""
    with contextlib.suppress(TypeError):
        if (count := operator.index(value)) >= least:
            return count
    raise ArgumentError(f"{argument} must be a whole number of {least} or more, not {value!r}.")
