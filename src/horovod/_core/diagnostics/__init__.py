"""Watching this rank from other threads: the watchdog, stack samples and the timeline."""

from horovod._core.diagnostics.stacks import user_line
from horovod._core.diagnostics.timeline import Timeline
from horovod._core.diagnostics.watchdog import Watchdog, watchdog_of
