"""Reducing gradients for DistributedOptimizer. docs/architecture.md follows one step through these files."""

from horovod.torch._gradients.early_edits import record_clipping
from horovod.torch._gradients.metadata import ExtrasByRank, StepExtras
from horovod.torch._gradients.registry import stop_tracking, while_swapping
from horovod.torch._gradients.state import (
    ParameterState,
    ReduceOptions,
    TrackedOptimizer,
    count_step,
    restart_step_counts,
)
from horovod.torch._gradients.tracker import tracker_of
