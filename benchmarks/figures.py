"""The line through which a worker hands its figures to the driver."""

# Workers also run on Python 3.9, which builds of the original Horovod use.
from __future__ import annotations

import json

Figures = dict[str, float]

_MARK = "RESULT "


def publish(figures: Figures) -> None:
    print(_MARK + json.dumps(figures), flush=True)


def extract(output: str) -> Figures | None:
    """Find the figures in a job's output, behind whatever prefix its launcher added."""
    _, mark, rest = output.partition(_MARK)
    return json.loads(rest.splitlines()[0]) if mark else None
