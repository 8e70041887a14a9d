"""Watching this rank: the watchdog, stack samples, the timeline, and the checks for mistakes."""

from horovod._core.diagnostics.checks import SampleSender, SampleSeries, is_check_due
from horovod._core.diagnostics.digests import Digests, hash_tensor, is_readable
from horovod._core.diagnostics.non_finite import check_gradients_of_step, is_finite, non_finite_error, values_of
from horovod._core.diagnostics.replicas import Replica, vote
from horovod._core.diagnostics.stacks import call_site, user_line
from horovod._core.diagnostics.timeline import Timeline
from horovod._core.diagnostics.watchdog import EXITED, Watchdog, watchdog_of
