"""horovodrun --status: once or again and again, for a person or for a program."""

from __future__ import annotations

import contextlib
import json
import shutil
import sys
import time
from collections.abc import Callable

from horovod._errors import ArgumentError
from horovod.runner._cli.status_table import describe_status
from horovod.runner._driver import STATUS_VERSION, ask_jobs

_NO_JOB = "no job of yours is running on this host; ask on the host where it was launched"
_REDRAW_SECONDS = 1.0
_LINES_BESIDE_ROWS = 10  # a job's title, the table's header, and what follows the table
_CLEAR, _HOME, _ERASE_LINE, _ERASE_BELOW = "\x1b[2J", "\x1b[H", "\x1b[K", "\x1b[J"


def show_status(is_json: bool, is_repeated: bool, write_line: Callable[[str], None]) -> None:
    """Raises OSError if the jobs cannot be asked, and ArgumentError if a single table would have no job in it."""
    if not is_repeated:
        if not (text := _as_json() if is_json else _as_tables()):
            raise ArgumentError(_NO_JOB)
        write_line(text)
        return
    is_redrawn, start = sys.stdout.isatty() and not is_json, _CLEAR
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            if is_redrawn:
                write_line(start + _as_screen())
                start = ""
            else:
                write_line(_as_json() if is_json else f"{_as_tables() or _NO_JOB}\n")
            time.sleep(_REDRAW_SECONDS)


def _as_json() -> str:
    return json.dumps({"version": STATUS_VERSION, "time": time.time(), "jobs": ask_jobs()})


def _as_tables() -> str:
    return "\n\n".join(map(describe_status, ask_jobs()))


def _as_screen() -> str:
    """Overwrite the last screen, so that it does not flicker. A line that wrapped or scrolled would spoil that."""
    (columns, lines), jobs = shutil.get_terminal_size(), ask_jobs()
    rows = max(lines // max(len(jobs), 1) - _LINES_BESIDE_ROWS, 4)
    text = "\n\n".join(describe_status(job, rows) for job in jobs) or _NO_JOB
    shown = [f"{time.strftime('%X')}  Ctrl-C ends this view, and the jobs go on.", *text.splitlines()][: lines - 1]
    return _HOME + "\n".join(line[: columns - 1] + _ERASE_LINE for line in shown) + _ERASE_BELOW
