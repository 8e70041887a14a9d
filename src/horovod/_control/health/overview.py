"""A rank's present figures as plain data, for `horovodrun --status`, the metrics and the job's record."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from horovod._control.health.diagnosis import activity_of
from horovod._control.health.status import Usage
from horovod._control.health.worker_state import WorkerState

_PARTS = ("data", "compute", "transfer", "waiting")
_LONGEST_TEXT = 500


def overviews_of(members: Mapping[int, WorkerState], now: float) -> list[dict[str, Any]]:
    """`members` are one generation's, by rank. The keys are a stored format, which docs/monitoring.md describes."""
    overviews = [_overview_of(rank, member, now) for rank, member in members.items()]
    # See [Note: Transfer and waiting].
    stepping = [pair for pair in zip(members.values(), overviews, strict=True) if pair[1]["step_parts"]]
    least_in_step = min((_blocked(overview["step_parts"]) for _, overview in stepping), default=0.0)
    least_in_total = min((_blocked(overview["total_parts"]) for _, overview in stepping), default=0.0)
    for member, overview in stepping:
        in_step, total = overview["step_parts"], overview["total_parts"]
        _move_to_waiting(in_step, max(in_step["transfer"] - least_in_step, 0.0))
        # The totals are counters, so neither may fall when one rank's heartbeat is newer than another's.
        member.hidden_waiting = max(member.hidden_waiting, total["transfer"] - least_in_total)
        _move_to_waiting(total, member.hidden_waiting)
    return overviews


def _blocked(parts: Mapping[str, float]) -> float:
    return parts["transfer"] + parts["waiting"]


def _move_to_waiting(parts: dict[str, float], seconds: float) -> None:
    parts["transfer"], parts["waiting"] = round(parts["transfer"] - seconds, 6), round(parts["waiting"] + seconds, 6)


def _overview_of(rank: int, member: WorkerState, now: float) -> dict[str, Any]:
    status, (doing, where) = member.status, activity_of(member, now)
    step_seconds, step_parts = _recent_step(member)
    since_step = status.seconds_since_step
    return {
        "rank": rank,
        "worker": member.worker,
        "host": member.host[:_LONGEST_TEXT],
        "pid": member.pid,
        "step": status.steps,
        "step_seconds": step_seconds,
        "step_parts": step_parts,
        "total_parts": _parts(status.usage, Usage(), 1),
        "waiting_share": round(status.waiting_share, 4),
        "bytes": status.usage.bytes,
        # The clock runs on for a rank whose heartbeats have stopped.
        "seconds_since_step": None if since_step is None else round(since_step + now - member.heard_at, 3),
        "doing": doing[:_LONGEST_TEXT],
        "where": where[-_LONGEST_TEXT:],
        "memory": status.memory._asdict(),
    }


def _recent_step(member: WorkerState) -> tuple[float | None, dict[str, float] | None]:
    """Return the mean seconds of the rank's latest steps, and their parts."""
    usages = member.recent_usages
    if not usages:
        return member.status.step_seconds, None
    first, last = usages[0] if len(usages) > 1 else Usage(), usages[-1]
    steps = last.steps - first.steps
    return round((last.seconds - first.seconds) / steps, 6), _parts(last, first, steps)


def _parts(last: Usage, first: Usage, steps: int) -> dict[str, float]:
    return {part: round(max(getattr(last, part) - getattr(first, part), 0.0) / steps, 6) for part in _PARTS}
