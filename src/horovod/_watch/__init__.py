"""Watching a torch.distributed script from the side, on any back end. docs/watching.md describes what users get.

[Note: Watching a script]
Nothing here changes a result, sends anything to another rank, or waits for a GPU. Hooks count the steps and the calls,
and time the waits. The watchdog's thread sends that to the coordinator, which compares the ranks. Only `--detect-nan`
reads gradients as the script runs, and raises.

This module is imported with PyTorch in every worker of horovodrun, so it loads the others only once a group is made.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from horovod._settings import SWITCH, read_variable
from horovod._variables import WATCH

_is_installed = False


def is_on() -> bool:
    return read_variable(WATCH, SWITCH) is not False


def install() -> None:
    """Watch each group of torch.distributed that is made from now on."""
    global _is_installed
    if _is_installed or not is_on():
        return
    _is_installed = True
    from horovod import _torch_private  # In a worker, importing it calls this function.

    _torch_private.on_group_changes(*map(_in_groups, ("before_meeting", "watch", "unwatch")))


def _in_groups(name: str) -> Callable[..., None]:
    def call(*arguments: Any) -> None:
        getattr(importlib.import_module("horovod._watch.groups"), name)(*arguments)

    return call
