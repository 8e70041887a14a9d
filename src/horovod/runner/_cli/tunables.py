"""The flags that reach workers as environment variables. The command line and the config file share this table."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from horovod import _variables
from horovod._errors import ArgumentError
from horovod._settings import (
    BEST_VALUE,
    COUNT,
    FOLDER,
    LOG_LEVEL,
    NUMBER,
    PATH,
    SETTINGS_CHOICE,
    SWITCH,
    TIME_LIMIT,
    Parser,
    variable_of,
    whole_number,
)


class Tunable(NamedTuple):
    flag: str
    key: str  # its name in a config file
    variable: str
    read: Parser
    to_variable: Callable[[Any], Any] = lambda value: value

    @property
    def name(self) -> str:
        return self.flag.replace("-", "_")


# fmt: off
TUNABLES = [
    Tunable("fusion-threshold-mb", "params.fusion_threshold_mb", variable_of("bucket_bytes"), NUMBER,
            lambda n: int(n * 2**20)),
    Tunable("cycle-time-ms", "params.cycle_time_ms", "HOROVOD_CYCLE_TIME", NUMBER),
    Tunable("cache-capacity", "params.cache_capacity", "HOROVOD_CACHE_CAPACITY", COUNT),
    Tunable("hierarchical-allreduce", "params.hierarchical_allreduce", "HOROVOD_HIERARCHICAL_ALLREDUCE", SWITCH),
    Tunable("hierarchical-allgather", "params.hierarchical_allgather", "HOROVOD_HIERARCHICAL_ALLGATHER", SWITCH),
    Tunable("torus-allreduce", "params.torus_allreduce", "HOROVOD_TORUS_ALLREDUCE", SWITCH),
    Tunable("autotune", "autotune.enabled", variable_of("autotune"), SWITCH),
    Tunable("autotune-log-file", "autotune.log_file", variable_of("autotune_log"), PATH),
    Tunable("autotune-warmup-samples", "autotune.warmup_samples", variable_of("autotune_warm_up"), COUNT),
    Tunable("autotune-steps-per-sample", "autotune.steps_per_sample", variable_of("autotune_steps"), COUNT),
    Tunable("autotune-bayes-opt-max-samples", "autotune.bayes_opt_max_samples",
            "HOROVOD_AUTOTUNE_BAYES_OPT_MAX_SAMPLES", COUNT),
    Tunable("autotune-gaussian-process-noise", "autotune.gaussian_process_noise",
            "HOROVOD_AUTOTUNE_GAUSSIAN_PROCESS_NOISE", NUMBER),
    Tunable("timeline-filename", "timeline.filename", variable_of("timeline"), PATH),
    Tunable("timeline-mark-cycles", "timeline.mark_cycles", variable_of("marks_cycles"), SWITCH),
    Tunable("stall-check", "stall_check.enabled", variable_of("is_stall_check_off"), SWITCH, operator.not_),
    Tunable("stall-check-warning-time-seconds", "stall_check.warning_time_seconds",
            variable_of("stall_warning"), TIME_LIMIT),
    Tunable("stall-check-shutdown-time-seconds", "stall_check.shutdown_time_seconds",
            variable_of("stall_limit"), TIME_LIMIT),
    Tunable("mpi-threads-disable", "library_options.mpi_threads_disable", "HOROVOD_MPI_THREADS_DISABLE", SWITCH),
    Tunable("num-nccl-streams", "library_options.num_nccl_streams", "HOROVOD_NUM_NCCL_STREAMS", COUNT),
    Tunable("thread-affinity", "library_options.thread_affinity", "HOROVOD_THREAD_AFFINITY", COUNT),
    Tunable("gloo-timeout-seconds", "library_options.gloo_timeout_seconds", "HOROVOD_GLOO_TIMEOUT_SECONDS", TIME_LIMIT),
    Tunable("log-level", "logging.level", _variables.LOG_LEVEL, LOG_LEVEL),
    Tunable("log-hide-timestamp", "logging.hide_timestamp", _variables.LOG_HIDE_TIME, SWITCH),
    Tunable("watch", "checks.watch", variable_of("is_watched"), SWITCH),
    Tunable("checks", "checks.enabled", variable_of("has_checks"), SWITCH),
    Tunable("detect-nan", "checks.detect_nan", variable_of("detects_nan"), SWITCH),
    Tunable("checkpoint-dir", "checkpoint.dir", variable_of("checkpoint_dir"), FOLDER),
    Tunable("checkpoint-every", "checkpoint.every", variable_of("checkpoint_seconds"), TIME_LIMIT),
    Tunable("keep-checkpoints", "checkpoint.keep", variable_of("kept_checkpoints"), whole_number(1)),
    Tunable("keep-best", "checkpoint.keep_best", variable_of("best_value"), BEST_VALUE, ":".join),
    Tunable("start-afresh", "checkpoint.start_afresh", variable_of("starts_afresh"), SWITCH),
    Tunable("resume-from", "checkpoint.resume_from", variable_of("resume_from"), FOLDER),
    Tunable("weights-from", "checkpoint.weights_from", variable_of("weights_from"), FOLDER),
    Tunable("changed-settings", "checkpoint.changed_settings", variable_of("changed_settings"), SETTINGS_CHOICE),
    Tunable("grace-seconds", "checkpoint.grace_seconds", variable_of("grace_seconds"), TIME_LIMIT),
]
# fmt: on


def to_variables(options: Mapping[str, Any]) -> dict[str, str]:
    values = {
        tunable.variable: tunable.to_variable(options[tunable.name])
        for tunable in TUNABLES
        if options.get(tunable.name) is not None
    }
    return {name: str(int(value) if isinstance(value, bool) else value) for name, value in values.items()}


def read_tunables(**given: Any) -> dict[str, Any]:
    """Check keyword arguments as the command line would check the flags of the same names. Others are left out."""
    options = {}
    for tunable in TUNABLES:
        value = given.get(tunable.name)
        if value is not None:
            try:
                options[tunable.name] = tunable.read(str(value))
            except ValueError as error:
                raise ArgumentError(f"{tunable.name} {error}") from None
    return options
