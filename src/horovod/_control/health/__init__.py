"""What the coordinator knows about each worker: heartbeats, failures, stalls, deadlocks and mistakes."""

from horovod._control.health import checkpoint_report, error_report, mistakes
from horovod._control.health.checkpoint_report import report_checkpoint
from horovod._control.health.events import (
    Checkpointed,
    Dismissed,
    Event,
    Failed,
    Formed,
    LeftEarly,
    Notice,
    Shortage,
    Silent,
    StateLost,
    Stuck,
)
from horovod._control.health.generation import DEADLOCK, LOST, STALL, StallLimits
from horovod._control.health.history import History
from horovod._control.health.link_check import CHECK_SECONDS, DIAL_SECONDS
from horovod._control.health.monitor import HAD_REPORTS, HAD_SESSION, REVIEW_SECONDS, Monitor
from horovod._control.health.series import PARTS, Series
from horovod._control.health.snapshots import MOST_ROUNDS
from horovod._control.health.status import (
    ANY_RANK,
    CONNECTING,
    EVERY_KEY,
    GLOO_ON_ONE_HOST,
    HEARTBEAT_SECONDS,
    LINK,
    NEXT_GENERATION,
    OWN_GPU,
    POINT_TO_POINT,
    SHARED_MEMORY,
    TORCH_GROUP,
    Memory,
    Snapshot,
    Status,
    StepTime,
    Usage,
    Wait,
    name_group,
)
from horovod._control.health.usage_report import NOTHING_TO_REPORT, UsageReport, describe_usage, report_usage
from horovod._control.health.worker_state import Error, Fault, WorkerState
