"""Where a job's time went, and the changes that would help most."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from horovod._control import tabulate
from horovod._control.health.history import History
from horovod._control.health.verdict import RankTime, judge, name_late_rank
from horovod._control.health.worker_state import WorkerState

NOTHING_TO_REPORT = "There is nothing to report, since no rank ran a collective."
_MOST_ROWS = 16


class Row(NamedTuple):
    rank: int
    host: str
    seconds: list[float]  # of data, computing, transfer and waiting
    shares: list[float]

    def cells(self) -> list[str]:
        parts = zip(self.seconds, self.shares, strict=True)
        return [str(self.rank), self.host, *(f"{seconds * 1e3:,.1f} ms ({share:.0%})" for seconds, share in parts)]


class UsageReport(NamedTuple):
    title: str
    rows: list[Row]  # In a large job, these are the ranks with the least and the most work of their own.
    findings: list[str]


def report_usage(members: Sequence[WorkerState], history: History) -> UsageReport | None:
    if not (ranks := _rank_times(members, history)):
        return None
    has_steps = all(each.usage.steps for each in ranks)
    by_work = sorted(ranks, key=lambda each: each.usage.data + each.usage.compute)
    rows = []
    for rank, host, usage in sorted({*by_work[: _MOST_ROWS // 2], *by_work[-_MOST_ROWS // 2 :]}):
        parts = (usage.data, max(0.0, usage.compute), usage.transfer, usage.waiting)
        steps = usage.steps if has_steps else 1
        rows.append(Row(rank, host, [part / steps for part in parts], [part / usage.seconds for part in parts]))
    title = "Time in a step, after the first" if has_steps else "Time in all"
    if len(rows) < len(ranks):
        title += f", on the least and the most busy of {len(ranks):,} ranks"
    return UsageReport(title, rows, judge(ranks, history))


def describe_usage(members: Sequence[WorkerState], history: History) -> str:
    if (report := report_usage(members, history)) is None:
        return NOTHING_TO_REPORT
    header = ["rank", "host", "waiting for data", "compute", "transfer", "waiting for the slowest"]
    return "\n".join([f"{report.title}:", tabulate(header, [row.cells() for row in report.rows]), *report.findings])


def name_straggler(history: History) -> str | None:
    """Return a sentence about the rank that the others wait for, if there is one beyond the noise."""
    return name_late_rank(_rank_times(history.members(), history), history)


def _rank_times(members: Sequence[WorkerState], history: History) -> list[RankTime]:
    """Apply [Note: Transfer and waiting] to the totals. The matched steps also show ranks that take turns to wait."""
    usages = {rank: member.status.usage for rank, member in enumerate(members) if member.status.usage.seconds}
    comparison = history.comparison if history.comparison and len(history.comparison.usages) == len(members) else None
    # The ranks' last heartbeats may be some steps apart, so this compares shares and not seconds.
    least_share = min(((usage.transfer + usage.waiting) / usage.seconds for usage in usages.values()), default=0.0)
    ranks = []
    for rank, usage in usages.items():
        transfer = min(usage.transfer, least_share * usage.seconds)
        if comparison and usage.steps and (in_a_step := comparison.transfer_in_a_step(rank)) is not None:
            transfer = min(transfer, in_a_step * usage.steps)
        waiting = usage.waiting + usage.transfer - transfer
        ranks.append(RankTime(rank, members[rank].host, usage._replace(transfer=transfer, waiting=max(0.0, waiting))))
    return ranks
