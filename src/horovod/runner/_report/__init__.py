"""The page that `horovodrun --report-file` writes. Only write_page() loads the plotting library."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Any

from horovod._errors import ArgumentError


def check_available() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ArgumentError("--report-file needs matplotlib. Install it with: pip install matplotlib")


def write_page(record: dict[str, Any], path: Path) -> None:
    """Write the page for a job's record, as one file that needs no network."""
    check_available()
    from horovod.runner._report.page import render
    from horovod.runner._report.run import Run

    # A command or a message can hold bytes that are not UTF-8.
    path.write_text(render(Run.from_record(record)), encoding="utf-8", errors="replace")
