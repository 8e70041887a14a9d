"""The ranks' step times and memory through a job, in a bounded size."""

from __future__ import annotations

from typing import Any

from horovod._control.health.worker_state import WorkerState


class History:
    def note(self, generation: str, size: int, member: WorkerState) -> None:
        """Take in the status that a member has just sent."""

    def to_json(self) -> dict[str, Any]:
        return {}
