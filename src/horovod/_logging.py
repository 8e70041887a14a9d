"""Where Roundel's messages go, and which of them are shown.

Workers and the coordinator log through `logging.getLogger(__name__)`, after configure(). Each job's launcher has a
logger of its own, from launcher_logger(), because one process can run several jobs with different streams and levels.
If the user has given the "horovod" logger a handler or a level, both kinds use that in place of ours.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from horovod import _variables
from horovod._errors import ArgumentError
from horovod._settings import LOG_LEVEL, SWITCH, Parser, read_variable

TRACE = 5

_configured_level = logging.NOTSET  # what configure() last set; any other level on the logger is the user's


class _Handler(logging.Handler):
    def __init__(self, write_line: Callable[[str], None], environment: Mapping[str, str]) -> None:
        super().__init__()
        self._write_line = write_line
        hides_time = _read(_variables.LOG_HIDE_TIME, SWITCH, environment)
        if hides_time is None:
            hides_time = log_level(environment) > logging.DEBUG
        self.setFormatter(logging.Formatter("%(message)s" if hides_time else "[%(asctime)s] %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._write_line(self.format(record))
        except Exception:
            self.handleError(record)


def log_level(environment: Mapping[str, str]) -> int:
    """Return HOROVOD_LOG_LEVEL as a level of `logging`. The default is WARNING."""
    name = _read(_variables.LOG_LEVEL, LOG_LEVEL, environment) or "WARNING"
    return TRACE if name == "TRACE" else int(getattr(logging, name))


def configure() -> None:
    """Send this process's messages to `sys.stderr`, at the environment's level. A later call reads the level again."""
    global _configured_level
    logger = logging.getLogger("horovod")
    has_user_handler = _has_user_handler(logger)
    for handler in [handler for handler in logger.handlers if isinstance(handler, _Handler)]:
        logger.removeHandler(handler)
    if not has_user_handler:
        logger.addHandler(_Handler(_stderr_writer("Roundel: "), os.environ))
        logger.propagate = False
    if not _user_level(logger):
        _configured_level = log_level(os.environ)
        logger.setLevel(_configured_level)


def launcher_logger(environment: Mapping[str, str], write_line: Callable[[str], None] | None = None) -> logging.Logger:
    """Return a new logger for one job's launcher. It passes each message to `write_line`, or prints it on stderr."""
    shared = logging.getLogger("horovod")
    logger = logging.Logger("horovod.runner", _user_level(shared) or log_level(environment))
    if _has_user_handler(shared):
        logger.parent = shared
    else:
        logger.addHandler(_Handler(write_line or _stderr_writer("horovodrun: "), environment))
    return logger


def _has_user_handler(logger: logging.Logger) -> bool:
    return not all(isinstance(handler, _Handler) for handler in logger.handlers)


def _user_level(logger: logging.Logger) -> int:
    return logging.NOTSET if logger.level == _configured_level else logger.level


def _stderr_writer(prefix: str) -> Callable[[str], None]:
    def write_line(text: str) -> None:
        # sys.stderr is looked up for each message, because notebooks and test runners replace it.
        sys.stderr.write(f"{prefix}{text}\n")
        sys.stderr.flush()

    return write_line


def _read(variable: str, parser: Parser, environment: Mapping[str, str]) -> Any:
    """Treat a bad value as unset, so that a logging variable never stops a job."""
    with contextlib.suppress(ArgumentError):
        return read_variable(variable, parser, environment)
    return None
