"""Reducing gradients for DistributedOptimizer. docs/architecture.md follows one step through these files."""

from horovod.torch._gradients.registry import stop_tracking
from horovod.torch._gradients.state import ParameterState, ReduceOptions, TrackedOptimizer
from horovod.torch._gradients.sync import ExtrasByRank, StepExtras
from horovod.torch._gradients.tracker import tracker_of
