"""The options that reach workers as variables. One table serves the command line and the config file."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

_LOG_LEVELS = ("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL")


def whole_number(text: str, least: int = 0, most: float = math.inf) -> int:
    if not text.isdecimal() or not least <= int(text) <= most:
        bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"needs a whole number, {bounds}, not {text!r}")
    return int(text)


def amount(text: str) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return int(value) if value.is_integer() else value
    except ValueError:
        pass
    raise ValueError(f"needs a number, at least 0, such as 2 or 0.5, not {text!r}")


def switch(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(f"needs true or false, not {text!r}")
    return text.lower() in ("true", "yes", "on", "1")


def _log_level(text: str) -> str:
    if text.upper() not in _LOG_LEVELS:
        raise ValueError(f"needs one of {', '.join(_LOG_LEVELS)}, not {text!r}")
    return text.upper()


class Tunable(NamedTuple):
    flag: str
    key: str  # in a config file
    variable: str  # after HOROVOD_
    read: Callable[[str], Any]
    to_variable: Callable[[Any], Any] = lambda value: value

    @property
    def name(self) -> str:
        return self.flag.replace("-", "_")


def _opposite(value: bool) -> bool:
    return not value


# fmt: off
TUNABLES = [
    Tunable("fusion-threshold-mb", "params.fusion_threshold_mb", "FUSION_THRESHOLD", amount, lambda n: int(n * 2**20)),
    Tunable("cycle-time-ms", "params.cycle_time_ms", "CYCLE_TIME", amount),
    Tunable("cache-capacity", "params.cache_capacity", "CACHE_CAPACITY", whole_number),
    Tunable("hierarchical-allreduce", "params.hierarchical_allreduce", "HIERARCHICAL_ALLREDUCE", switch),
    Tunable("hierarchical-allgather", "params.hierarchical_allgather", "HIERARCHICAL_ALLGATHER", switch),
    Tunable("torus-allreduce", "params.torus_allreduce", "TORUS_ALLREDUCE", switch),
    Tunable("autotune", "autotune.enabled", "AUTOTUNE", switch),
    Tunable("autotune-log-file", "autotune.log_file", "AUTOTUNE_LOG", str),
    Tunable("autotune-warmup-samples", "autotune.warmup_samples", "AUTOTUNE_WARMUP_SAMPLES", whole_number),
    Tunable("autotune-steps-per-sample", "autotune.steps_per_sample", "AUTOTUNE_STEPS_PER_SAMPLE", whole_number),
    Tunable("autotune-bayes-opt-max-samples", "autotune.bayes_opt_max_samples",
            "AUTOTUNE_BAYES_OPT_MAX_SAMPLES", whole_number),
    Tunable("autotune-gaussian-process-noise", "autotune.gaussian_process_noise",
            "AUTOTUNE_GAUSSIAN_PROCESS_NOISE", amount),
    Tunable("timeline-filename", "timeline.filename", "TIMELINE", str),
    Tunable("timeline-mark-cycles", "timeline.mark_cycles", "TIMELINE_MARK_CYCLES", switch),
    Tunable("stall-check", "stall_check.enabled", "STALL_CHECK_DISABLE", switch, _opposite),
    Tunable("stall-check-warning-time-seconds", "stall_check.warning_time_seconds", "STALL_CHECK_TIME_SECONDS", amount),
    Tunable("stall-check-shutdown-time-seconds", "stall_check.shutdown_time_seconds",
            "STALL_SHUTDOWN_TIME_SECONDS", amount),
    Tunable("mpi-threads-disable", "library_options.mpi_threads_disable", "MPI_THREADS_DISABLE", switch),
    Tunable("num-nccl-streams", "library_options.num_nccl_streams", "NUM_NCCL_STREAMS", whole_number),
    Tunable("thread-affinity", "library_options.thread_affinity", "THREAD_AFFINITY", whole_number),
    Tunable("gloo-timeout-seconds", "library_options.gloo_timeout_seconds", "GLOO_TIMEOUT_SECONDS", amount),
    Tunable("log-level", "logging.level", "LOG_LEVEL", _log_level),
    Tunable("log-hide-timestamp", "logging.hide_timestamp", "LOG_HIDE_TIME", switch),
]
# fmt: on


def to_variables(options: Mapping[str, Any]) -> dict[str, str]:
    values = {
        f"HOROVOD_{tunable.variable}": tunable.to_variable(options[tunable.name])
        for tunable in TUNABLES
        if options.get(tunable.name) is not None
    }
    return {name: str(int(value) if isinstance(value, bool) else value) for name, value in values.items()}
