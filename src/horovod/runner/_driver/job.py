"""The description of a job, and its outcome."""

from __future__ import annotations

from typing import NamedTuple

SAVE_SECONDS = 30.0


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
    save_seconds: float = SAVE_SECONDS  # how long the workers have after a signal to the launcher
    is_interactive: bool = False  # The launcher's standard input goes to rank 0, and to breakpoints.
    is_restart: bool = False
    may_restart: bool = False


class JobResult(NamedTuple):
    """How a job ended. `worker` is the one whose failure ended it, if any."""

    exit_code: int = 0
    message: str = ""
    worker: int | None = None
    is_final: bool = False  # No restart may follow.


class StartError(Exception):
    """The job cannot start. The message names the host, the cause and the fix."""
