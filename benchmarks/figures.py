"""The line through which a worker hands its figures to the driver."""

# Workers also run on Python 3.9, which builds of the original Horovod use.
from __future__ import annotations

import json

# By figure, then by contender.
Table = dict[str, dict[str, float]]

ROUNDEL = "roundel"
_MARK = "RESULT "


def publish(table: Table) -> None:
    print(_MARK + json.dumps(table), flush=True)


def extract(output: str) -> Table | None:
    """Find the figures in a job's output, behind whatever prefix its launcher added."""
    _, mark, rest = output.partition(_MARK)
    return json.loads(rest.splitlines()[0]) if mark else None
