"""Telling the user, at the end of a job, of the flags that had no effect on it."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Iterator, Set

from horovod._control import grouped
from horovod._control.health import HAD_REPORTS, HAD_SESSION
from horovod._settings import Settings
from horovod.runner._driver import Job

_AUTOTUNE_DETAILS = ("autotune_log_file", "autotune_warmup_samples", "autotune_steps_per_sample")
_STALL_LIMITS = ("stall_check_warning_time_seconds", "stall_check_shutdown_time_seconds")
_CHECKPOINT_DETAILS = ("checkpoint_every", "keep_checkpoints", "start_afresh", "changed_settings")
_ELASTIC_DETAILS = ("max_num_proc", "elastic_timeout", "reset_limit", "cooldown_range")
_SPELLINGS = {"max_num_proc": "max-np", "cooldown_range": "blacklist-cooldown-range"}


def describe_idle_flags(job: Job, options: Namespace, effects: Set[str]) -> str:
    """Return one line, or nothing if every flag had an effect. `effects` comes from Coordinator.effects()."""
    reasons: dict[str, str] = {}
    for names, reason in _unmet_needs(job, effects):
        for name in filter(vars(options).get, names):
            reasons.setdefault(f"--{_SPELLINGS.get(name, name).replace('_', '-')}", reason)
    flags_by_reason = grouped((reason, flag) for flag, reason in reasons.items())
    return "; ".join(f"{_listed(flags)} had no effect, because {reason}" for reason, flags in flags_by_reason.items())


def _unmet_needs(job: Job, effects: Set[str]) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield options that would have been idle in this job, with the reason. The first reason for each is shown."""
    settings = Settings.from_environment(os.environ | job.variables)
    if HAD_REPORTS not in effects:
        others = " or init_process_group()" if settings.is_watched else ", and --no-watch hides other scripts"
        reason = "no rank called hvd.init()" + (", which an elastic job needs" if job.is_elastic else others)
        yield ("report", "report_file", "metrics_port", "checks", "detect_nan", "stall_check", *_STALL_LIMITS), reason
    if settings.is_stall_check_off:
        yield _STALL_LIMITS, "the stall check is off"
    if "detects_nan" not in effects:
        yield ("detect_nan",), "no optimizer step was checked"
    if not settings.autotune:
        yield _AUTOTUNE_DETAILS, "--autotune was not given"
    if "bucket_bytes" not in effects:
        reason = "no DistributedOptimizer of horovod.torch reduced gradients between ranks"
        yield ("fusion_threshold_mb", "autotune", *_AUTOTUNE_DETAILS), reason
    if "timeline" not in effects:
        reason = "nothing was traced" + ("" if HAD_SESSION in effects else " (the timeline shows Roundel's own calls)")
        yield ("timeline_filename", "timeline_mark_cycles"), reason
    if HAD_SESSION not in effects and not job.keeps_checkpoints:  # Otherwise hvd.init() has said so.
        yield _CHECKPOINT_DETAILS, "there is no --checkpoint-dir"
    if not job.is_elastic:
        yield _ELASTIC_DETAILS, "only --min-np or --host-discovery-script makes a job elastic"


def _listed(flags: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(flags[:-1]), flags[-1])))
