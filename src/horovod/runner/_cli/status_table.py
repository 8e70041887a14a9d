"""The text of `horovodrun --status` for one job."""

from __future__ import annotations

import collections
import itertools
from typing import Any

from horovod._control import tabulate

Rank = dict[str, Any]

_MOST_ROWS = 32
_MOST_ACTIVITIES = 3  # in the summary of the ranks that have no row
_LONGEST_COMMAND = 1_000
_HEADER = ["rank", "host", "step", "step time", "since step", "waiting", "now"]


def describe_status(job: dict[str, Any], most_rows: int = _MOST_ROWS) -> str:
    if job["problem"]:
        return f"pid {job['pid']} {job['problem']}"
    lines, ranks = [_printable(job["command"][:_LONGEST_COMMAND]), f"pid {job['pid']}"], job["ranks"]
    if not ranks:
        return "\n".join([*lines, "No rank has called hvd.init() or init_process_group(), or all have left."])
    shown = _notable(ranks, most_rows)
    lines.append(tabulate(_HEADER, [_row(rank) for rank in ranks if rank["worker"] in shown]))
    if others := [rank for rank in ranks if rank["worker"] not in shown]:
        lines += _summary(others)
    if job["straggler"]:
        lines.append(_printable(job["straggler"]))
    return "\n".join(lines)


def _printable(text: str) -> str:
    """Escape what a terminal would act on. Names of files, tensors and errors come from the user's script."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _activity(rank: Rank) -> str:
    return _printable(f"{rank['doing']} at {rank['where']}" if rank["where"] else rank["doing"])


def _row(rank: Rank) -> list[str]:
    step_time = "-" if rank["step_seconds"] is None else f"{rank['step_seconds'] * 1e3:,.1f} ms"
    since_step = "-" if rank["seconds_since_step"] is None else f"{rank['seconds_since_step']:,.1f} s"
    figures = [str(rank["step"]), step_time, since_step, f"{rank['waiting_share']:.0%}"]
    return [str(rank["rank"]), _printable(rank["host"]), *figures, _activity(rank)]


def _notable(ranks: list[Rank], count: int) -> set[int]:
    """Return the workers that get a row: in turn the oddest, the furthest behind, and those that wait least."""
    alike = collections.Counter((rank["doing"], rank["where"]) for rank in ranks)
    orders = (
        sorted(ranks, key=lambda rank: alike[rank["doing"], rank["where"]]),
        sorted(ranks, key=lambda rank: -(rank["seconds_since_step"] or 0.0)),
        sorted(ranks, key=lambda rank: rank["waiting_share"]),
    )
    workers = dict.fromkeys(rank["worker"] for turn in zip(*orders, strict=True) for rank in turn)
    return set(itertools.islice(workers, count))


def _summary(ranks: list[Rank]) -> list[str]:
    least, most = min(rank["step"] for rank in ranks), max(rank["step"] for rank in ranks)
    steps = f"step {least}" if least == most else f"steps {least} to {most}"
    activities = collections.Counter(map(_activity, ranks)).most_common(_MOST_ACTIVITIES)
    headline = f"{len(ranks):,} more, at {steps}; --json lists every rank. Most often:"
    return [headline, *(f"  {count:>5,}  {activity}" for activity, count in activities)]
