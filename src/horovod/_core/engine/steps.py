"""The count of optimizer steps, which heartbeats and reports carry."""

from __future__ import annotations


class Steps:
    """The number of optimizer steps that this process has taken. Each framework's optimizer adds to it."""

    taken = 0
