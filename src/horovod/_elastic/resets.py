"""The loop that calls an elastic job's training function again after each change of ranks."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from horovod._core import Agreement, elastic, engine_of, global_process_set, lifecycle, objects, progress, session
from horovod._elastic.committer import Committer
from horovod._errors import HorovodInternalError, HostsUpdatedInterrupt

_log = logging.getLogger(__name__)
_MOST_ATTEMPTS_WITHOUT_PROGRESS = 5
_UNSYNCED = (
    "Rank 0 was lost before it had shared its state. No other worker has what it alone loaded, such as a checkpoint, "
    "so training could start from the wrong weights. Start the job again."
)

_has_state = False  # This worker has been in the first generation, or has completed a sync.


class _RetryLimit:
    """Ends a job whose error comes back after every reset, though no worker was lost and training has not moved on."""

    def __init__(self, committer: Committer) -> None:
        self._committer, self._failures = committer, 0
        self._workers: list[int] = []
        self._commits, self._steps = committer.commits, progress.steps

    def count(self, error: RuntimeError) -> None:
        committer, workers = self._committer, list(session.current().membership.workers)
        # One commit with no step before it may only be the first line of the loop.
        has_progressed = committer.commits - self._commits > 1 or committer.steps_at_commit > self._steps
        self._failures = self._failures + 1 if workers == self._workers and not has_progressed else 1
        self._workers, self._commits, self._steps = workers, committer.commits, progress.steps
        if self._failures == _MOST_ATTEMPTS_WITHOUT_PROGRESS:
            raise RuntimeError(
                f"Training failed {self._failures} times in a row with the same workers and no progress, so another "
                f"reset would not help. The last error was: {error}"
            ) from None


def train_with_resets(train: Callable[[], Any], committer: Committer, reset: Callable[[], object]) -> Any:
    global _has_state
    state = committer.contents.state
    _has_state |= lifecycle.was_in_first_generation
    # Save now, since a checkpoint may have been loaded after the state was made, and the first sync may fail.
    committer.save()
    if elastic.is_newcomer():
        lifecycle.renew(_has_state)
    is_reset, loss = False, None
    has_roots_state = session.current().placement.rank == 0
    retries = _RetryLimit(committer)
    while True:
        try:
            if is_reset:
                # The old engines close first, so that nothing in flight writes over what is restored.
                lifecycle.renew(_has_state)
                if loss is None:
                    state.save()  # check_host_updates() does not save, and the sync may still fail.
                else:
                    if session.current().placement.rank == 0 and has_roots_state:
                        _log.warning("going back to the last commit, since %s", loss)
                    state.restore()
            is_known = objects.broadcast_object(has_roots_state, 0, "elastic.has_state", global_process_set)
            committer.contents.align_own_values(has_rolled_back=loss is not None)
            if is_reset:
                reset()
                with elastic.resetting():
                    state.on_reset()
            committer.sync_and_save(must_resume="" if is_known else _UNSYNCED)
            _has_state = has_roots_state = True
            result = train()
            elastic.confirm_results()
            # Wait for all ranks, since one that had exited would be missing if the others had to roll back.
            engine_of(global_process_set).run(Agreement("return from hvd.elastic.run", {}))
            return result
        except HostsUpdatedInterrupt:
            is_reset, loss = True, None
            progress.missed_commits = 0  # This rank goes on from its present state, so it has missed no commit.
        except RuntimeError as error:
            if not isinstance(error, HorovodInternalError) and not elastic.has_default_group_failed():
                raise
            retries.count(error)
            is_reset, loss = True, str(error)
        committer.contents.check_reset(loss)
