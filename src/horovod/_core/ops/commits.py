"""The exchanges that go with each commit of an elastic job."""

from __future__ import annotations

import dataclasses
from typing import Any

from horovod._core.engine import Operation
from horovod._core.transport import Communicator


@dataclasses.dataclass
class _CommitTracker:
    """How this rank's elastic commits compare with those of the other ranks."""

    is_unannounced: bool = False  # This rank has committed, and will say so in its next HostUpdateCheck.
    missed: int = 0  # the commits that others have made since this rank's last, while it waited in join()


commit_tracker = _CommitTracker()


class HostUpdateCheck(Operation):
    """The barrier that follows each commit of an elastic job.

    Its result is true if any rank has heard that workers are to be added or removed, and all are ready for a reset.
    """

    kind = "check_host_updates"
    omits_equal_details = True

    def __init__(self, has_heard: bool, is_ready: bool) -> None:
        self.detail, commit_tracker.is_unannounced = (has_heard, is_ready, commit_tracker.is_unannounced), False

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> bool:
        common = self.common_detail(details)
        have_heard, are_ready, have_saved = zip(*([common] if common else details.values()), strict=True)
        is_reset_due = any(have_heard) and all(are_ready)  # The other ranks save their state before a reset.
        if communicator.rank not in details and (is_reset_due or any(have_saved)):
            commit_tracker.missed += 1
        return is_reset_due


class CommitVote(Operation):
    """An exchange before a commit, which gives the votes of the ranks that are not in join()."""

    kind = "state.commit"

    def __init__(self, vote: tuple[Any, ...]) -> None:
        self.detail = vote

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> list[tuple[Any, ...]]:
        return list(details.values())
