"""The description of a job, and its outcome."""

from __future__ import annotations

from typing import NamedTuple

from horovod._settings import GRACE_SECONDS
from horovod.runner._hosts import KeptAgents

# After a failure, a worker with no checkpoint to write has this long to exit after SIGTERM.
_TERMINATE_SECONDS = 3.0


class Job(NamedTuple):
    command: list[str]
    size: int
    directory: str
    variables: dict[str, str]
    interfaces: str = ""
    start_timeout: float | None = None
    title: str = ""  # for --status
    is_elastic: bool = False
    checks_stalls: bool = True
    save_seconds: float = GRACE_SECONDS  # how long the workers have after a signal to the launcher
    keeps_checkpoints: bool = False
    is_interactive: bool = False  # The launcher's standard input goes to rank 0, and to breakpoints.
    is_restart: bool = False
    may_restart: bool = False
    unsent_variables: frozenset[str] = frozenset()  # The hosts get these by another way.
    kept_agents: KeptAgents | None = None  # Only a job with this has spares. It is shared by all attempts.

    @property
    def terminate_seconds(self) -> float:
        """The time between SIGTERM and SIGKILL, when the launcher ends a worker because of a failure."""
        return max(self.save_seconds, _TERMINATE_SECONDS) if self.keeps_checkpoints else _TERMINATE_SECONDS


class JobResult(NamedTuple):
    """How a job ended. `worker` is the one whose failure ended it, if any."""

    exit_code: int = 0
    message: str = ""
    worker: int | None = None
    is_final: bool = False  # No restart may follow.


class StartError(Exception):
    """The job cannot start. The message names the host, the cause and the fix."""
