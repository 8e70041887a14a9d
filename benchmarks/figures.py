"""The line through which a worker hands its figures to the driver."""

import json

Figures = dict[str, float]

_MARK = "RESULT "


def publish(figures: Figures) -> None:
    print(_MARK + json.dumps(figures), flush=True)


def extract(output: str) -> Figures | None:
    """Find the figures in a job's output, behind whatever prefix its launcher added."""
    _, mark, rest = output.partition(_MARK)
    return json.loads(rest.splitlines()[0]) if mark else None
