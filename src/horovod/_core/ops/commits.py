"""The meeting that follows each commit of an elastic job, and how far this rank's saved state lags the others'."""

from __future__ import annotations

import dataclasses
from typing import Any

from horovod._core.engine import Operation
from horovod._core.transport import Communicator


@dataclasses.dataclass
class _Saves:
    is_untold: bool = False  # this rank has committed, and its next check is to say so
    missed: int = 0  # that other ranks have made since this rank's last, while it waited in join()


saves = _Saves()


class ChangeCheck(Operation):
    """A barrier, whose result says whether any rank has heard that workers are to come or go, and all are ready."""

    kind = "check_host_updates"

    def __init__(self, has_heard: bool, is_ready: bool) -> None:
        self.detail, saves.is_untold = (has_heard, is_ready, saves.is_untold), False

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> bool:
        have_heard, are_ready, have_saved = zip(*details.values(), strict=True)
        is_reset_due = any(have_heard) and all(are_ready)  # and then they save
        if communicator.rank not in details and (is_reset_due or any(have_saved)):
            saves.missed += 1
        return is_reset_due
