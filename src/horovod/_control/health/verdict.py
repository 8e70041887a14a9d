"""Saying what limits a job, and which change would help."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import fmean, median_low
from typing import NamedTuple

from horovod._control import grouped, name_ranks
from horovod._control.health.history import History
from horovod._control.health.memory_growth import find_growth
from horovod._control.health.status import GLOO_ON_ONE_HOST, LINK, Usage

_NEGLIGIBLE_SHARE = 0.1
_DOMINANT_SHARE = 0.3
_MANY_CALLS = 10  # collectives in one step
_ENOUGH_SECONDS = 60  # to tell a small lag from noise. See [Note: Stragglers].
_MOST_NAMED_RANKS = 8
# A host's round trip stands out if it exceeds every other host's by this factor, and by these seconds.
_ROUND_TRIP_FACTOR, _ROUND_TRIP_MARGIN = 4, 0.002
_LOADER_ADVICE = "Raise the DataLoader's num_workers, set persistent_workers=True, or prepare the samples beforehand."
_HOST_TIME = (
    "This is host time. The host does not wait for the GPU's kernels, so their time counts wherever the script next "
    "reads a result. Use torch.profiler to see the GPU's time."
)


class RankTime(NamedTuple):
    """A rank's totals, in which `transfer` holds no waiting. See [Note: Transfer and waiting]."""

    rank: int
    host: str
    usage: Usage


class _Cause(NamedTuple):
    cost: float  # as a share of the job's time
    text: str


def judge(ranks: Sequence[RankTime], history: History) -> list[str]:
    """Return the findings, with the costliest first. Each is one or more sentences."""
    has_gpu_work = any(each.usage.has_gpu_work for each in ranks)
    straggler = _straggler(history)
    causes = [straggler, _slow_loaders(ranks, has_gpu_work)]
    if not has_gpu_work:
        causes.append(_communication(ranks, history, is_waiting_explained=straggler is not None))
    findings = [cause.text for cause in sorted(filter(None, causes), reverse=True)]
    if has_gpu_work:
        return [*findings, *_memory_findings(history), _HOST_TIME]
    if not findings:
        share = fmean((each.usage.transfer + each.usage.waiting) / each.usage.seconds for each in ranks)
        sound = f"Nothing holds the job up. Communication takes {share:.0%} of the time. Speed up the model."
        return [*_memory_findings(history), sound]
    return findings + _memory_findings(history)


def name_late_rank(ranks: Sequence[RankTime], history: History) -> str | None:
    """Return the first sentence about a rank whose loader, computing or link holds the others up."""
    if sentence := _straggler_sentence(history):
        return sentence
    if ranks and _share(ranks, "transfer") >= _DOMINANT_SHARE:
        return _slow_host_sentence(ranks, history)
    return None


def _share(ranks: Sequence[RankTime], part: str) -> float:
    return fmean(getattr(each.usage, part) / each.usage.seconds for each in ranks)


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms"


def _name_some(ranks: Sequence[int]) -> str:
    """Name the ranks, or count them if the list would be long."""
    names = name_ranks(sorted(ranks))
    return names if names.count(",") < _MOST_NAMED_RANKS else f"{len(ranks):,} ranks"


def _straggler_sentence(history: History) -> str | None:
    comparison = history.comparison
    if comparison is None or not (stragglers := comparison.stragglers()):
        return None
    worst, *rest = stragglers
    wait = "may wait" if comparison.usages[worst.rank].has_gpu_work else "wait"
    sentence = (
        f"{'Lately the' if worst.is_recent else 'The'} others {wait} for rank {worst.rank} on "
        f"{comparison.hosts[worst.rank]}, whose {'data loader' if worst.is_loader else 'computing'} takes "
        f"{_milliseconds(worst.seconds)} a step where theirs takes {_milliseconds(worst.usual_seconds)}"
    )
    if rest:
        is_one_host = len({comparison.hosts[each.rank] for each in stragglers}) == 1
        sentence += f", and also for {_name_some([each.rank for each in rest])}{' on that host' * is_one_host}"
    return f"{sentence}."


def _straggler(history: History) -> _Cause | None:
    if history.comparison is None or not (stragglers := history.comparison.stragglers()):
        return None
    if stragglers[0].is_loader:
        advice = "Check the storage that it reads and the size of its samples, or raise its DataLoader's num_workers."
    else:
        advice = "Give it as much work as they have, and check what else runs on its host."
    return _Cause(stragglers[0].cost, f"{_straggler_sentence(history)} {advice}")


def _slow_loaders(ranks: Sequence[RankTime], has_gpu_work: bool) -> _Cause | None:
    shares = [each.usage.data / each.usage.seconds for each in ranks]
    if (share := median_low(shares)) < _NEGLIGIBLE_SHARE:
        return None
    who = "every rank" if min(shares) >= _NEGLIGIBLE_SHARE else "most ranks"
    caveat = ", though the GPU may be busy meanwhile" * has_gpu_work
    text = f"The data loaders are slow on {who}: waiting for data takes {share:.0%} of the time{caveat}."
    return _Cause(share, f"{text} {_LOADER_ADVICE}")


def _communication(ranks: Sequence[RankTime], history: History, is_waiting_explained: bool) -> _Cause | None:
    transfer, waiting = _share(ranks, "transfer"), 0.0 if is_waiting_explained else _share(ranks, "waiting")
    if transfer + waiting < _NEGLIGIBLE_SHARE:
        return None
    usage = max((each.usage for each in ranks), key=lambda usage: usage.calls)
    if usage.steps and (calls := usage.calls / usage.steps) > _MANY_CALLS:
        merge = "Put their tensors into one" if usage.is_torch_script else "Merge them with grouped_allreduce"
        text = f"A step makes {calls:.0f} separate calls. {merge}, or make them less often."
    elif waiting > transfer:
        text = _advise_on_waiting(ranks, waiting)
    else:
        text = _advise_on_transfer(ranks, history, transfer)
    return _Cause(transfer + waiting, text)


def _accumulate(ranks: Sequence[RankTime]) -> str:
    how = "under DDP's no_sync()" if _is_torch_script(ranks) else "with backward_passes_per_step"
    return f"raise the batch size, or accumulate gradients {how}"


def _is_torch_script(ranks: Sequence[RankTime]) -> bool:
    return any(each.usage.is_torch_script for each in ranks)


def _advise_on_waiting(ranks: Sequence[RankTime], waiting: float) -> str:
    work = [(each.usage.data + each.usage.compute) / each.usage.seconds for each in ranks]
    fact = f"Waiting for each other takes {waiting:.0%} of the ranks' time"
    if not all(each.usage.steps for each in ranks):
        return f"{fact}. A straggler can be told from noise only in a job whose ranks all take optimizer steps."
    if max(work) - median_low(work) <= waiting / 2:
        return f"{fact}, and they take turns at being slow. Make their batches alike in cost, or {_accumulate(ranks)}."
    if ranks[0].usage.seconds < _ENOUGH_SECONDS:
        return f"{fact}, but the job was too short to tell a straggler from noise. Run it for over a minute."
    return f"{fact}, but no rank is steadily late. Look for work that only some do, such as evaluating or saving."


def _advise_on_transfer(ranks: Sequence[RankTime], history: History, transfer: float) -> str:
    paths, is_torch_script = {each.usage.path for each in ranks} - {""}, _is_torch_script(ranks)
    takes, less_often = f"{transfer:.0%} of the time", f"Send less often: {_accumulate(ranks)}."
    if GLOO_ON_ONE_HOST in paths:
        return "The ranks share a host but not its memory. Give /dev/shm room, and leave ROUNDEL_TRANSPORT unset."
    # PyTorch's own back ends report no path.
    if LINK in paths or (not paths and len({each.host for each in ranks}) > 1):
        if transfer >= _DOMINANT_SHARE and (sentence := _slow_host_sentence(ranks, history)):
            return f"{sentence} Check that host's network, and what else uses it."
        fact = f"The link between the hosts limits the job: transfer takes {takes}."
        if is_torch_script:
            hook = "register_comm_hook(*hvd.Compression.int8().ddp_hook())"
            return f"{fact} Unless DDP has a hook already, call its {hook}. Or {_accumulate(ranks)}."
        if any(each.usage.could_compress for each in ranks):
            return f"{fact} Pass compression=hvd.Compression.int8() to the optimizer."
        return f"{fact} {less_often}"
    fact = f"Transfer limits the job: it takes {takes}."
    if not is_torch_script:
        return f"{fact} {less_often}"
    back_end = "" if paths else ' On one host, init_process_group("roundel") uses shared memory instead of sockets.'
    return f"{fact}{back_end} DDP's gradient_as_bucket_view=True saves a copy. {less_often}"


def _slow_host_sentence(ranks: Sequence[RankTime], history: History) -> str | None:
    """One host may be the coordinator's own, so it takes three to compare two links."""
    if history.comparison is None:
        return None
    readings = zip(history.comparison.hosts, history.comparison.round_trips, strict=True)
    by_host: Mapping[str, list[float]] = grouped((host, seconds) for host, seconds in readings if seconds)
    if len(by_host) < 3:
        return None
    *_, (others, _), (slowest, host) = sorted((median_low(seconds), host) for host, seconds in by_host.items())
    if slowest < max(others * _ROUND_TRIP_FACTOR, others + _ROUND_TRIP_MARGIN):
        return None
    if not (its_ranks := [each.rank for each in ranks if each.host == host]):
        return None
    return (
        f"The others wait for {_name_some(its_ranks)} on {host}, whose link has a round trip of "
        f"{_milliseconds(slowest)} where theirs have at most {_milliseconds(others)}."
    )


def _memory_findings(history: History) -> list[str]:
    findings = []
    for is_on_gpu in False, True:
        if found := find_growth(history.series, is_on_gpu):
            worst, *rest = found
            others = f" It also grows on {_name_some([each.rank for each in rest])}." if rest else ""
            findings.append(
                f"{'GPU' if is_on_gpu else 'Host'} memory grows steadily on rank {worst.rank}, by "
                f"{worst.bytes_per_second * 60 / 2**20:,.1f} MiB a minute, and has reached "
                f"{worst.latest_bytes / 2**20:,.0f} MiB.{others} Look for something that each step keeps, such as a "
                "loss that is stored without .item()."
            )
    return findings
