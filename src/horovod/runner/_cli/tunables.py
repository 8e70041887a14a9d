"""The flags that reach workers as environment variables. The command line and the config file share this table."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from horovod._settings import COUNT, LOG_LEVEL, NUMBER, PATH, SWITCH, TIME_LIMIT, Parser


class Tunable(NamedTuple):
    flag: str
    key: str  # its name in a config file
    variable: str  # its variable's name, without the prefix
    read: Parser
    to_variable: Callable[[Any], Any] = lambda value: value
    prefix: str = "HOROVOD_"

    @property
    def name(self) -> str:
        return self.flag.replace("-", "_")


def _opposite(value: bool) -> bool:
    return not value


# fmt: off
TUNABLES = [
    Tunable("fusion-threshold-mb", "params.fusion_threshold_mb", "FUSION_THRESHOLD", NUMBER, lambda n: int(n * 2**20)),
    Tunable("cycle-time-ms", "params.cycle_time_ms", "CYCLE_TIME", NUMBER),
    Tunable("cache-capacity", "params.cache_capacity", "CACHE_CAPACITY", COUNT),
    Tunable("hierarchical-allreduce", "params.hierarchical_allreduce", "HIERARCHICAL_ALLREDUCE", SWITCH),
    Tunable("hierarchical-allgather", "params.hierarchical_allgather", "HIERARCHICAL_ALLGATHER", SWITCH),
    Tunable("torus-allreduce", "params.torus_allreduce", "TORUS_ALLREDUCE", SWITCH),
    Tunable("autotune", "autotune.enabled", "AUTOTUNE", SWITCH),
    Tunable("autotune-log-file", "autotune.log_file", "AUTOTUNE_LOG", PATH),
    Tunable("autotune-warmup-samples", "autotune.warmup_samples", "AUTOTUNE_WARMUP_SAMPLES", COUNT),
    Tunable("autotune-steps-per-sample", "autotune.steps_per_sample", "AUTOTUNE_STEPS_PER_SAMPLE", COUNT),
    Tunable("autotune-bayes-opt-max-samples", "autotune.bayes_opt_max_samples",
            "AUTOTUNE_BAYES_OPT_MAX_SAMPLES", COUNT),
    Tunable("autotune-gaussian-process-noise", "autotune.gaussian_process_noise",
            "AUTOTUNE_GAUSSIAN_PROCESS_NOISE", NUMBER),
    Tunable("timeline-filename", "timeline.filename", "TIMELINE", PATH),
    Tunable("timeline-mark-cycles", "timeline.mark_cycles", "TIMELINE_MARK_CYCLES", SWITCH),
    Tunable("stall-check", "stall_check.enabled", "STALL_CHECK_DISABLE", SWITCH, _opposite),
    Tunable("stall-check-warning-time-seconds", "stall_check.warning_time_seconds",
            "STALL_CHECK_TIME_SECONDS", TIME_LIMIT),
    Tunable("stall-check-shutdown-time-seconds", "stall_check.shutdown_time_seconds",
            "STALL_SHUTDOWN_TIME_SECONDS", TIME_LIMIT),
    Tunable("mpi-threads-disable", "library_options.mpi_threads_disable", "MPI_THREADS_DISABLE", SWITCH),
    Tunable("num-nccl-streams", "library_options.num_nccl_streams", "NUM_NCCL_STREAMS", COUNT),
    Tunable("thread-affinity", "library_options.thread_affinity", "THREAD_AFFINITY", COUNT),
    Tunable("gloo-timeout-seconds", "library_options.gloo_timeout_seconds", "GLOO_TIMEOUT_SECONDS", TIME_LIMIT),
    Tunable("log-level", "logging.level", "LOG_LEVEL", LOG_LEVEL),
    Tunable("log-hide-timestamp", "logging.hide_timestamp", "LOG_HIDE_TIME", SWITCH),
    Tunable("checks", "checks.enabled", "CHECKS", SWITCH, prefix="ROUNDEL_"),
    Tunable("detect-nan", "checks.detect_nan", "DETECT_NAN", SWITCH, prefix="ROUNDEL_"),
    Tunable("checkpoint-dir", "checkpoint.dir", "CHECKPOINT_DIR", PATH, os.path.abspath, prefix="ROUNDEL_"),
    Tunable("checkpoint-every", "checkpoint.every", "CHECKPOINT_EVERY", TIME_LIMIT, prefix="ROUNDEL_"),
]
# fmt: on


def to_variables(options: Mapping[str, Any]) -> dict[str, str]:
    values = {
        tunable.prefix + tunable.variable: tunable.to_variable(options[tunable.name])
        for tunable in TUNABLES
        if options.get(tunable.name) is not None
    }
    return {name: str(int(value) if isinstance(value, bool) else value) for name, value in values.items()}
