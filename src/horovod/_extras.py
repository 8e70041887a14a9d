"""Importing the libraries that only some of Roundel's modules need."""

from __future__ import annotations

import importlib
import sys
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import `module`, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{module}.".startswith(f"{error.name}."):
            raise  # The module is installed, but one of its own imports is missing.
        raise ModuleNotFoundError(
            f"This part of Roundel needs {error.name}, which is not installed. It comes with the {extra!r} extra. "
            "In a clone of Roundel, run:\n"
            f'    {sys.executable} -m pip install ".[{extra}]"',
            name=error.name,
        ) from None
