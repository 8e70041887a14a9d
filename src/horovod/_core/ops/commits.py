"""The exchanges that go with each commit of an elastic job."""

from __future__ import annotations

from typing import Any

from horovod._core.engine import Operation
from horovod._core.progress import progress
from horovod._core.transport import Communicator


class HostUpdateCheck(Operation):
    """The barrier that follows each commit of an elastic job.

    Its result is true if any rank has heard that workers are to be added or removed, and all are ready for a reset.
    """

    kind = "check_host_updates"
    omits_equal_details = True
    _announced_commits = 0  # those of this process that an earlier check has told the others of

    def __init__(self, has_heard: bool, is_ready: bool) -> None:
        self.detail = has_heard, is_ready, progress.commits > HostUpdateCheck._announced_commits
        HostUpdateCheck._announced_commits = progress.commits

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> bool:
        common = self.common_detail(details)
        have_heard, are_ready, have_saved = zip(*([common] if common else details.values()), strict=True)
        is_reset_due = any(have_heard) and all(are_ready)  # The other ranks save their state before a reset.
        if communicator.rank not in details and (is_reset_due or any(have_saved)):
            progress.missed_commits += 1
        return is_reset_due


class CommitVote(Operation):
    """An exchange before a commit, which gives the votes of the ranks that are not in join()."""

    kind = "state.commit"

    def __init__(self, vote: tuple[Any, ...]) -> None:
        self.detail = vote

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> list[tuple[Any, ...]]:
        return list(details.values())
