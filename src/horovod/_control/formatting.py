"""Phrases that several messages share."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence


def name_ranks(ranks: Iterable[int]) -> str:
    """Return "rank 3", or "ranks 0-2, 7"."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ordered), lambda at: at[1] - at[0])]
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def tabulate(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format a table with indented columns that are as wide as they need to be."""
    table = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
