"""The messages that describe a deadlocked or stalled job."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from horovod._control import JOIN, grouped, name_ranks, shadows_others, tabulate
from horovod._control.health.status import HEARTBEAT_SECONDS, POINT_TO_POINT, TORCH_GROUP, Wait, title_of
from horovod._control.health.wait_graph import waits_for_own_gpu
from horovod._control.health.worker_state import WorkerState

SILENT_SECONDS = 4 * HEARTBEAT_SECONDS
_MOST_ROWS = 24


def explain_deadlock(members: Sequence[WorkerState], stuck: Collection[int], now: float) -> str:
    return (
        f"Deadlock: {name_ranks(stuck)} wait for each other in different operations.\n"
        f"{activity_table(members, now)}\n{_likely_fix(members, stuck)}"
    )


def explain_stall(
    members: Sequence[WorkerState], waits: dict[int, Wait], late: Collection[int], now: float, outcome: str
) -> str:
    waits = {rank: wait for rank, wait in waits.items() if rank not in late} or waits
    longest = max(waits.values(), key=lambda wait: wait.seconds)
    who = f"{name_ranks(waits)} {'has' if len(waits) == 1 else 'have'} waited {longest.seconds:.0f} s"
    if late:
        headline = f"{who} for {name_ranks(late)} in {longest.what}."
    elif longest.call_number and len({wait.what for wait in waits.values() if wait[:2] == longest[:2]}) > 1:
        steps = {rank: members[rank].status.steps for rank in waits}
        fix = _likely_fix_in_torch_groups(steps, [longest.group])
        return f"{who} in different calls, which cannot match. {outcome}\n{activity_table(members, now)}\n{fix}"
    else:
        headline = f"{who} in {longest.what}. Every rank has arrived, so the transfer is slow or a link is down."
    return f"{headline} {outcome}\n{activity_table(members, now)}"


def activity_of(member: WorkerState, now: float) -> tuple[str, str]:
    """Return what a rank is doing, and at which line."""
    status = member.status
    if member.is_gone:
        return member.fault().how.splitlines()[0], ""
    if not member.pid:
        return "has not joined the job yet", ""
    if now - member.heard_at > SILENT_SECONDS:
        return f"silent for {now - member.heard_at:.0f} s (frozen, or holding the GIL)", status.where
    if not status.waits:
        return status.doing or "runs", status.where
    wait = waits_for_own_gpu(status) or status.waits[0]
    title = title_of(wait.group)
    return f"waits in {wait.what}{f' of {title}' if title else ''}", wait.where


def activity_table(members: Sequence[WorkerState], now: float) -> str:
    alike = grouped(((*activity_of(each, now), str(each.status.steps)), rank) for rank, each in enumerate(members))
    rarest = sorted(alike, key=lambda row: len(alike[row]))[:_MOST_ROWS]
    rows = []
    for row in sorted(rarest, key=alike.__getitem__):
        hosts = list(dict.fromkeys(members[rank].host for rank in alike[row]))
        rows.append([name_ranks(alike[row]), hosts[0] if len(hosts) == 1 else f"{len(hosts)} hosts", *row])
    return tabulate(["rank", "host", "doing", "where", "steps"], rows)


def _likely_fix(members: Sequence[WorkerState], stuck: Collection[int]) -> str:
    steps = {rank: members[rank].status.steps for rank in stuck}
    waits = {rank: members[rank].status.waits[0] for rank in stuck}
    training = {rank for rank, wait in waits.items() if shadows_others(wait.rule) and wait.rule != JOIN}
    if any(wait.what.startswith(POINT_TO_POINT) for wait in waits.values()):
        return (
            "Each send needs a receive with the same tag, and waits for it. Have one rank of a pair receive first, or "
            "start both with the asynchronous forms before waiting."
        )
    if all(wait.group.endswith(TORCH_GROUP) for wait in waits.values()):
        return _likely_fix_in_torch_groups(steps, {wait.group for wait in waits.values()})
    if any(wait.rule == JOIN for wait in waits.values()):
        return "hvd.join() covers the global process set only. Finish the other sets' collectives before it."
    if len({wait.group for wait in waits.values()}) > 1:
        return "Ranks that share several process sets must use them in the same order."
    conditional = "a collective under a condition such as `if hvd.rank() == 0`"
    if len(set(steps.values())) > 1 or training:
        short = set(stuck) - training if training else {rank for rank in stuck if steps[rank] < max(steps.values())}
        return (
            f"If {name_ranks(short)} ran out of data first, call hvd.join() on every rank after the loop, or give "
            f"every rank as many batches. Otherwise look for {conditional}."
        )
    return f"Every rank must make the same calls with the same names. Look for {conditional}."


def _likely_fix_in_torch_groups(steps: dict[int, int], groups: Collection[str]) -> str:
    if len(groups) > 1:
        return "Ranks that share several process groups must use them in the same order."
    conditional = "a collective under a condition such as `if dist.get_rank() == 0`"
    if short := {rank for rank, count in steps.items() if count < max(steps.values())}:
        return (
            f"If {name_ranks(short)} ran out of data first, train inside DDP's `with model.join():`, or give every "
            f"rank as many batches. Otherwise look for {conditional}."
        )
    return f"Every rank of a process group must make the same calls. Look for {conditional}."
