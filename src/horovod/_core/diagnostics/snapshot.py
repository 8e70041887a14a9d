"""A rank's stacks and latest calls, which the job's record keeps from a stall or a failure."""

from __future__ import annotations

import collections
import threading
from collections.abc import Mapping

from horovod._control.health import Snapshot
from horovod._core.diagnostics.stacks import describe_site, stacks_of
from horovod._core.engine import Engine, Operation
from horovod._torch_private import flight_recorder_calls

_MOST_CALLS = 20
_MOST_THREADS = 16
_MOST_FRAMES = 100
_LONGEST_LINE = 300

# Only the keys are kept, since an operation holds its tensors.
_finished: collections.deque[tuple[str, object]] = collections.deque(maxlen=_MOST_CALLS)


def _note(operation: Operation) -> None:
    _finished.append(operation.key)


def take_snapshot(engines: Mapping[str, Engine]) -> Snapshot:
    threads = [thread for thread in threading.enumerate() if not thread.name.startswith("roundel-")][:_MOST_THREADS]
    names = {thread.ident: thread.name for thread in threads}
    stacks = {}
    for number, (ident, stack) in enumerate(stacks_of(names).items()):
        name = names[ident] if names[ident] not in stacks else f"{names[ident]} ({number})"
        frames = [f"{describe_site(site)} in {site[0].co_name}" for site in reversed(stack[:_MOST_FRAMES])]
        stacks[name[:_LONGEST_LINE]] = [frame[-_LONGEST_LINE:] for frame in frames]
    calls = [f"{kind} {name!r}: finished" for kind, name in _finished.copy()]
    for engine in engines.values():
        calls += [f"{kind} {name!r}: unfinished" for kind, name in list(engine.pending)[:_MOST_CALLS]]
    calls = calls[-2 * _MOST_CALLS :] + flight_recorder_calls(_MOST_CALLS)
    return Snapshot(stacks, [call[:_LONGEST_LINE] for call in calls])


Engine.listeners.append(_note)
