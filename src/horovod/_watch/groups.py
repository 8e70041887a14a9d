"""Following the groups that a script makes and destroys. See [Note: Watching a script]."""

from __future__ import annotations

import atexit
import os
from typing import Any

import torch.distributed as dist

from horovod import _torch_private
from horovod._control import ELASTIC_WORKER
from horovod._core import watched_job
from horovod._watch import calls, loaders, models, steps

_watched: dict[str, calls.GroupCalls] = {}  # by the group's name
_may_meet = False  # The script has imported horovod.watch, so its ranks may start a coordinator of their own.
_is_job = False  # The default group has the ranks of the watched job.
_worlds = 0  # the number of default groups so far, since each gives its groups the same names again


def watch_under_any_launcher() -> None:
    global _may_meet
    _may_meet = True
    if dist.is_initialized() and not _is_job:
        for group in _torch_private.process_groups():  # The default group is the first.
            watch(group, is_default=group is dist.group.WORLD)


def before_meeting(url: str, rank: int, size: int) -> None:
    """Join the job before init_process_group() waits for the other ranks, so that a hang there is named too."""
    variables = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank >= 0 and size > 0:
        watched_job.join(rank, size)
    elif url == "env://" and all(map(str.isdecimal, variables)):
        watched_job.join(int(variables[0]), int(variables[1]))


def watch(group: Any, is_default: bool) -> None:
    global _is_job, _worlds
    if is_default:
        _worlds += 1
        store = _torch_private.store_of(group) if _may_meet else None
        is_real = dist.get_backend(group) != "fake"
        _is_job = is_real and watched_job.join(group.rank(), group.size(), store) is not None
    job = watched_job.current()
    if ELASTIC_WORKER in os.environ:  # Its first step shows that a script is not elastic.
        steps.count_steps()
    if not _is_job or job is None:
        return
    loaders.time_loaders()
    models.follow_wrappers()
    steps.count_steps()
    # A group of the roundel back end reports its calls itself.
    if type(group) is dist.ProcessGroup and calls.HAS_HOOKS and group.size() > 1:
        _watched[group.group_name] = calls.GroupCalls(group, f"{_worlds}/{group.group_name}", job)


@atexit.register  # A group that outlives the interpreter would crash as it frees a Python hook.
def unwatch(name: str | None = None) -> None:
    """Stop watching the group of this name, or all groups."""
    for known in [known for known in _watched if name in (None, known)]:
        _watched.pop(known).close()
