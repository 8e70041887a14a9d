"""The parts of elastic training that every framework's API uses. In a fixed job, the membership never changes."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

import torch.distributed as dist

from horovod import _logging, _variables
from horovod._control import ELASTIC_WORKER
from horovod._core.ops import Barrier, HostUpdateCheck
from horovod._core.progress import progress
from horovod._core.runtime import session
from horovod._core.runtime.process_sets import connected_engines, engine_of, global_process_set
from horovod._errors import HorovodInternalError
from horovod._settings import variable_of

_log = logging.getLogger(__name__)
_WARM_UP_STEPS = 9

_is_script_elastic = False  # It has made a state, or decorated a function with hvd.elastic.run.
_is_resetting = False  # It is not per thread, since a graph runs its collectives on threads of its own.


def is_elastic() -> bool:
    return session.current().membership.is_elastic


def is_newcomer() -> bool:
    """Whether this worker was started for a job that is under way, and has not joined it yet."""
    return session.current().membership.is_provisional


def is_awaiting_sync() -> bool:
    """Whether this worker is a newcomer, or is running its reset callbacks.

    Its peers may not be running the same code, so it must set up and warm up without collectives. The state sync that
    follows makes all ranks equal.
    """
    return is_newcomer() or _is_resetting


@contextlib.contextmanager
def resetting() -> Iterator[None]:
    global _is_resetting
    _is_resetting = True
    try:
        yield
    finally:
        _is_resetting = False


def confirm_results() -> None:
    """Raise unless every rank's GPU has finished its collectives without a fault. All ranks call it before saving.

    A collective on a GPU returns before its work is done, and a peer that aborts its kernels can leave a partial sum
    here.
    """
    engine = engine_of(global_process_set)
    devices, current = engine.communicator.devices, session.current()
    if devices.is_asynchronous or devices.orders_launches or current.default_group:  # All ranks agree on these.
        for connection in [*connected_engines(), *current.groups]:
            connection.wait_for_devices()
        engine.run(Barrier())


def has_default_group_failed() -> bool:
    """Whether a lost rank explains an error of any type, such as those that DDP and NCCL raise from C++."""
    current = session.current() if session.is_initialized() else None
    if current is None or current.default_group is None:
        return False
    return any(isinstance(group.failure, HorovodInternalError) for group in current.groups)


def warn_if_default_group_is_fixed() -> None:
    """An error is about to end this worker, and PyTorch's words for a lost rank do not name the fix."""
    if dist.is_initialized() and session.is_initialized() and session.current().default_group is None:
        _log.warning(
            "WARNING: the script made its own default group, which cannot outlive a worker. If a lost worker caused "
            "the error below, call hvd.init_process_group() in place of torch.distributed.init_process_group()."
        )


def note_elastic_script() -> None:
    global _is_script_elastic
    _is_script_elastic = True


def _warn_unless_script_is_elastic() -> None:
    # A TensorFlow script must take a step before it has the variables for a state.
    is_due = progress.steps == (_WARM_UP_STEPS if "horovod._keras" in sys.modules else 1)
    if not is_due or _is_script_elastic or os.environ.get(_variables.RANK) != "0":
        return
    has_trainer = "horovod._patches.trainer_calls" in sys.modules  # It may take steps before fit(), as a Tuner does.
    if ELASTIC_WORKER in os.environ:
        _logging.configure()
        _log.warning(
            "WARNING: this job is elastic, but its script trains outside hvd.elastic.run. Unless that is a warm-up, it "
            "will fail when a worker is lost or added. "
            "Put its model and optimizer into a state, and its loop under @hvd.elastic.run. "
            "For a script that uses Trainer or Lightning, or that saves its own checkpoints, use --max-restarts with "
            "--checkpoint-dir in place of --min-np or --host-discovery-script."
        )
    elif os.environ.get(variable_of("checkpoint_dir")) and not has_trainer:
        _logging.configure()
        _log.warning(
            "WARNING: --checkpoint-dir keeps none of these steps, because the script trains outside hvd.elastic.run. "
            "Put its model and optimizer into a state, and its loop under @hvd.elastic.run."
        )


progress.step_listeners.append(_warn_unless_script_is_elastic)


def has_membership_changed(is_ready: bool = True) -> bool:
    """Whether workers are to be added or removed. All ranks call it together, and get the same answer.

    The answer stays false until every rank passes `is_ready`.
    """
    engine, current = engine_of(global_process_set), session.current()
    has_heard = current.watchdog is not None and current.watchdog.outdated_generation == current.membership.generation
    if has_changed := engine.run(HostUpdateCheck(has_heard, is_ready)):
        confirm_results()  # The present state is about to be saved.
    return has_changed
