"""Slurm's compressed lists of nodes, such as `gpu[01-03,07],rack[1-2]n[1-4]`."""

from __future__ import annotations

import re

_NUMBERS = r"[0-9]+(?:-[0-9]+)?"
_NODES = rf"(?:[^\[\],\s]|\[{_NUMBERS}(?:,{_NUMBERS})*\])+"


def first_node(nodelist: str) -> str:
    """Raises ValueError if this is no list of nodes."""
    if not (match := re.fullmatch(rf"({_NODES})(?:,{_NODES})*", nodelist.strip())):
        raise ValueError(f"{nodelist!r} is not a list of Slurm nodes")
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", match[1])
