"""Where a job's time went, and the one change that would help most."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from horovod._control import tabulate
from horovod._control.health.history import History
from horovod._control.health.status import GLOO_ON_ONE_HOST, LINK, Usage
from horovod._control.health.worker_state import WorkerState

_NEGLIGIBLE_SHARE = 0.1
_MANY_CALLS = 10  # collectives in one step
_MOST_ROWS = 16
_HOST_TIME = (
    "This is host time. The host does not wait for the GPU's kernels, so their time counts wherever the script next "
    "reads a result. Use torch.profiler to see the GPU's time."
)
_ACCUMULATE = "raise the batch size, or accumulate gradients with backward_passes_per_step"


def describe_usage(members: Sequence[WorkerState], history: History) -> str:
    usages = {rank: member.status.usage for rank, member in enumerate(members) if member.status.usage.seconds}
    if not usages:
        return "There is nothing to report, since no rank ran a collective."
    has_steps = all(usage.steps for usage in usages.values())
    by_compute = sorted(usages, key=lambda rank: usages[rank].compute)
    shown = {*by_compute[: _MOST_ROWS // 2], *by_compute[-_MOST_ROWS // 2 :]}
    rows = []
    for rank in sorted(shown):
        usage = usages[rank]
        parts = (usage.compute, usage.transfer, usage.waiting)
        each = usage.steps if has_steps else 1
        rows.append(
            [str(rank), members[rank].host, *(f"{s / each * 1e3:,.1f} ms ({s / usage.seconds:.0%})" for s in parts)]
        )
    title = "Time in a step, after the first:" if has_steps else "Time in all:"
    table = tabulate(["rank", "host", "compute", "transfer", "waiting for the slowest"], rows)
    if any(usage.has_gpu_work for usage in usages.values()):
        return f"{title}\n{table}\n{_HOST_TIME}"
    slowest = by_compute[-1]
    advice = _advise(list(usages.values()), usages[slowest], f"rank {slowest} on {members[slowest].host}")
    return f"{title}\n{table}\n{advice}"


def _advise(usages: Sequence[Usage], slowest: Usage, its_name: str) -> str:
    transfer = statistics.fmean(usage.transfer / usage.seconds for usage in usages)
    waiting = statistics.fmean(usage.waiting / usage.seconds for usage in usages)
    lag = (slowest.compute - statistics.median_low(usage.compute for usage in usages)) / slowest.seconds
    if transfer + waiting < _NEGLIGIBLE_SHARE:
        return f"Communication takes {transfer + waiting:.0%} of the time. Speed up the model or its data loader."
    if waiting > transfer and lag > waiting / 2:
        return (
            f"The others wait for {its_name}. Give it as much work as they have, and check its data loader and what "
            "else runs on its host."
        )
    if slowest.steps and (calls := slowest.calls / slowest.steps) > _MANY_CALLS:
        return f"A step makes {calls:.0f} separate calls. Merge them with grouped_allreduce, or make them less often."
    if waiting > transfer:
        return f"The ranks take turns at being slow. Make their batches alike in cost, or {_ACCUMULATE}."
    paths = {usage.path for usage in usages}
    if GLOO_ON_ONE_HOST in paths:
        return "The ranks share a host but not its memory. Give /dev/shm room, and leave ROUNDEL_TRANSPORT unset."
    if LINK in paths and slowest.could_compress:
        return "The link between the hosts limits the job. Pass compression=hvd.Compression.int8() to the optimizer."
    return f"Transfer limits the job. Send less often: {_ACCUMULATE}."


def name_straggler(history: History) -> str | None:
    """Return a sentence about the rank that the others have lately waited for, if there is one beyond the noise."""
    return None
