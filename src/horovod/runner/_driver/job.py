"""The description of a job, and its outcome."""

from __future__ import annotations

from typing import NamedTuple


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


class JobResult(NamedTuple):
    """How a job ended. `worker` is the one whose failure ended it, if any."""

    exit_code: int = 0
    message: str = ""
    worker: int | None = None


class StartError(Exception):
    """The job cannot start. The message names the host, the cause and the fix."""
