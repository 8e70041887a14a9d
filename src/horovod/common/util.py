"""What this installation can do. No question here needs init(), and PyTorch is imported only to answer one.

`verbose` is accepted for Horovod's sake and changes nothing: there is no build to explain.
"""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

from horovod._settings import variables_set

__all__ = [
    "ccl_built",
    "ddl_built",
    "env",
    "extension_available",
    "gloo_built",
    "gpu_available",
    "mpi_built",
    "nccl_built",
    "split_list",
]

_Item = TypeVar("_Item")
_FRAMEWORKS = ("torch", "tensorflow", "keras")


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether Roundel has a module for a framework, such as "torch", and that framework is installed."""
    modules = ext_base_name, f"horovod.{ext_base_name}"
    return ext_base_name in _FRAMEWORKS and all(map(importlib.util.find_spec, modules))


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether that framework's module is available, and PyTorch, which moves its tensors, sees a GPU."""
    if not extension_available(ext_base_name):
        return False

    # is_available() would start the driver, which a process forked later could then not use.
    from horovod._core import accelerator

    return accelerator.device_count() > 0


def _basics() -> Any:
    from horovod._core import basics

    return basics


def mpi_built(verbose: bool = False) -> bool:
    """As hvd.mpi_built()."""
    return _basics().mpi_built()


def gloo_built(verbose: bool = False) -> bool:
    """As hvd.gloo_built()."""
    return _basics().gloo_built()


def nccl_built(verbose: bool = False) -> int:
    """As hvd.nccl_built()."""
    return _basics().nccl_built()


def ddl_built(verbose: bool = False) -> bool:
    """As hvd.ddl_built()."""
    return _basics().ddl_built()


def ccl_built(verbose: bool = False) -> bool:
    """As hvd.ccl_built()."""
    return _basics().ccl_built()


def env(**kwargs: str | None) -> contextlib.AbstractContextManager[None]:
    """Set environment variables for the length of a block. One given as None is left as it is."""
    return variables_set({name: value for name, value in kwargs.items() if value is not None})


def split_list(l: Sequence[_Item], n: int) -> list[Sequence[_Item]]:  # noqa: E741 (Horovod's name for it)
    """Cut a list into `n` consecutive parts. The first parts get any spare items."""
    ends = itertools.accumulate((len(l[part::n]) for part in range(n)), initial=0)
    return [l[start:end] for start, end in itertools.pairwise(ends)]
