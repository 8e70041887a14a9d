"""A decorator that keeps torch.compile from tracing a compiled step into the engine's raw copies and locks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def uncompiled(function: Function) -> Function:
    """Act like torch.compiler.disable, but without importing the compiler, which takes seconds."""
    is_compiling = torch.compiler.is_dynamo_compiling

    @functools.wraps(function)
    def run(*arguments: Any, **options: Any) -> Any:
        return (torch.compiler.disable(function) if is_compiling() else function)(*arguments, **options)

    return cast(Function, run)
