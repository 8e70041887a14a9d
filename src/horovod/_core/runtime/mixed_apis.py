"""One order of GPU launches in a script that uses both Horovod's API and NCCL groups of torch.distributed.

NCCL can deadlock when two ranks launch the kernels of different communicators in different orders. A call of
torch.distributed is launched at once, and an asynchronous operation of Horovod's only when all ranks have asked for it.
So the former first waits until the operations that were submitted before it have been launched. Every rank then
launches in the order of its script. A call that finds no such operation does not wait.
"""

from __future__ import annotations

import atexit
import logging
import time
import weakref
from typing import Any

import torch.distributed as dist

from horovod import _torch_private
from horovod._core.engine import Engine, Operation
from horovod._core.runtime.process_sets import registered
from horovod._core.transport import ACCELERATOR

_log = logging.getLogger(__name__)
_HOOK_ID = 0x526F756E64656C  # Any number will do that the script's own hooks do not have.
# A peer may never ask for an operation, as when one rank alone makes a backward pass, so the wait must end.
_LONGEST_WAIT_SECONDS = 5.0

_seen: weakref.WeakSet[Any] = weakref.WeakSet()  # the groups that have been looked at
_hooked: weakref.WeakSet[Any] = weakref.WeakSet()  # those of them that use NCCL
_given_up: weakref.WeakSet[Operation] = weakref.WeakSet()
_has_warned = False
_has_submitted = False  # This process has submitted an asynchronous operation on a CUDA tensor.


def launch_earlier_operations() -> None:
    """Wait until the process sets have launched their pending operations on CUDA tensors."""
    if not _has_submitted:
        return
    for process_set in list(registered.values()):
        engine = process_set._engine
        if engine is not None and engine.pending:
            _await_launches(engine)


def _await_launches(engine: Engine) -> None:
    global _has_warned
    pending = [each for each in list(engine.pending.values()) if each.order is not None and each not in _given_up]
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    for operation in pending:
        if engine.wait_until(operation, deadline):
            continue
        _given_up.update(pending)
        if not _has_warned:
            _has_warned = True
            _log.warning(
                "A call of torch.distributed has waited %g s for the other ranks to join %s, and now goes ahead of it. "
                "NCCL may hang if they launch the two in the other order. Make both calls in one order on all ranks.",
                *(_LONGEST_WAIT_SECONDS, operation.describe()),
            )
        return


def _before_call(call: Any) -> None:
    tensors = [*call.input_tensors, *call.output_tensors]
    if not tensors or not tensors[0].is_cpu:  # A barrier has no tensor.
        launch_earlier_operations()


def _hook_plain_groups() -> None:
    """Have PyTorch's own groups call launch_earlier_operations(). They take hooks since PyTorch 2.14."""
    global _has_submitted
    _has_submitted = True
    if not dist.is_initialized() or not hasattr(dist.ProcessGroup, "register_pre_hook"):
        return
    for group in _torch_private.process_groups():
        if type(group) is dist.ProcessGroup and group not in _seen:  # A roundel group makes the call itself.
            _seen.add(group)
            backend = _torch_private.backends_of(group).get(ACCELERATOR)
            if backend is not None and backend.name().startswith("nccl"):
                group.register_pre_hook(_HOOK_ID, _before_call)
                _hooked.add(group)


@atexit.register
def _remove_hooks() -> None:
    """A group that the script never destroys outlives the interpreter, and would crash as it frees a Python hook."""
    while _hooked:
        _hooked.pop().unregister_pre_hook(_HOOK_ID)


Engine.before_gpu_submit = _hook_plain_groups
