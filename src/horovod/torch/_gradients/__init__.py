"""Reducing gradients for DistributedOptimizer. docs/architecture.md follows one step through these files.

[Note: Ranks that differ]
- Ranks reduce the union of the gradients that they touched. One that no rank produced stays None.
- Wrapping never communicates. Names, shapes and options are compared at the first reduction, and again after any of
  them changes. `backward_passes_per_step` and `wait_in_backward` are not among the options compared.
- `.grad` tensors stay the script's own. Under Sum, or beside a joined rank, a reduced gradient is scaled back to one
  rank's part before autograd adds to it again, so that the next reduction counts it only once. Autograd waits before it
  adds to a gradient in flight.
- The wait in backward() is withdrawn only if every rank's training thread is blocked, and never for a late peer.
- step() also reduces the gradients that the script assigned. Step numbers are compared, so two different steps are
  never averaged.
- A rank that received a gradient inside step() misses the edits, such as clipping, that the others make after
  backward(). So all ranks copy the final gradient of a leader, the lowest rank that was in backward().
- A joined rank does not send what it had accumulated, which remains until it steps or calls zero_grad().
"""

from horovod.torch._gradients.early_edits import has_nonzero, record_clipping, record_unscaling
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
