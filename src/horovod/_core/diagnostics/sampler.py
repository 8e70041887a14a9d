"""Sampling this rank's engines and stacks from the watchdog's thread, so that collectives need not report anything."""

from __future__ import annotations

import collections
import hashlib
import threading
from collections.abc import Sequence
from typing import Any

from horovod._control import STRICT, shadows_others
from horovod._control.health import ANY_RANK, EVERY_KEY, OWN_GPU, Status, Usage, Wait
from horovod._core.diagnostics.stacks import current_frames, is_delegating, is_native, locate
from horovod._core.engine import Engine, Operation, Steps, tracing
from horovod._core.transport import KernelLaunch

_WINDOW_SAMPLES = 200
_LONG_WAIT_SECONDS = 0.9
# These keep a heartbeat below the limit on a message's size, whatever the names are.
_MOST_KEYS = 500_000
_LONGEST_DESCRIPTION = 300


def _digest_of(key: object) -> str:
    if key == (ANY_RANK, None):
        return ANY_RANK
    return hashlib.blake2b(repr(key).encode(), digest_size=8).hexdigest()


def usage() -> Usage:
    return Usage() if (recorder := tracing.recorder) is None else recorder.usage()


def unfinished_gpu_work(engine: Engine) -> tuple[KernelLaunch, bool] | None:
    try:
        return engine.communicator.devices.oldest_unfinished()
    except RuntimeError:  # This is a CUDA error, which the training thread is about to raise.
        return None


class StatusSampler:
    """Builds the status in each heartbeat: what this rank waits for, since when, and at which line."""

    def __init__(self) -> None:
        self._samples: collections.deque[bool] = collections.deque(maxlen=_WINDOW_SAMPLES)
        self._step_ends: collections.deque[tuple[float, int]] = collections.deque(maxlen=_WINDOW_SAMPLES // 4)
        self._first_seen: dict[tuple[Operation, int], float] = {}
        self._gpu_seen: dict[tuple[KernelLaunch, bool], float] = {}
        self._digests: dict[object, str] = {}  # of the keys in the last heartbeat
        self._blockage: tuple[Any, float] = (None, 0.0)

    def sample(self, engines: Sequence[Engine], now: float) -> None:
        self._samples.append(any(engine.waiters or engine.outside_waiters for engine in engines))
        if not self._step_ends or self._step_ends[-1][1] != Steps.taken:
            self._step_ends.append((now, Steps.taken))

    def status(self, engines: dict[str, Engine], now: float) -> Status:
        frames = current_frames()
        # This thread's own frame would form a reference cycle that keeps every thread's locals alive, gradients too.
        del frames[threading.get_ident()]
        training = frames.get(Engine.training_thread or 0)
        waits, first_seen, waiting_threads = [], {}, set[int]()
        for group, engine in engines.items():
            waiters = engine.waiters | engine.outside_waiters
            waiters = {thread: each for thread, each in waiters.items() if not each.done}
            waiting_threads.update(waiters)
            oldest = list(engine.pending.values())[:1]  # This is reported for a rank that polls and never waits.
            for thread, operation in waiters.items() or [(0, each) for each in oldest]:
                # A rank that shadows the others' operations while it waits, as in join(), is not stalled.
                mark = operation, engine.shadowed if shadows_others(operation.rule) else 0
                since = first_seen[mark] = self._first_seen.get(mark, now)
                where = locate(frames.get(thread), training)
                what = operation.describe()[:_LONGEST_DESCRIPTION]
                waits.append(Wait(group, _digest_of(operation.key), operation.rule, what, where, now - since))
        self._first_seen = first_seen
        waits += self._gpu_waits(engines, locate(training), now)

        users = {Engine.training_thread, threading.main_thread().ident}.union(
            *(e.users.copy() for e in engines.values())
        )
        has_native = any(thread in frames and is_native(frames[thread]) for thread in waiting_threads)
        others = [frames[thread] for thread in users - waiting_threads if thread in frames]
        could_act = not all(is_delegating(frame, has_native) for frame in others)
        is_blocked = waiting_threads and not could_act and not any(engine.is_moving for engine in engines.values())
        if not is_blocked or self._blockage[0] != set(first_seen):
            self._blockage = (set(first_seen) if is_blocked else None), now
        is_long = any(wait.seconds >= _LONG_WAIT_SECONDS for wait in waits)
        asked = self._pending_keys(engines if is_long else {})
        share = sum(self._samples) / max(1, len(self._samples))
        waits.sort(key=lambda wait: -wait.seconds)
        blocked_seconds = now - self._blockage[1]
        return Status(
            Steps.taken, self._step_seconds(), share, locate(training), waits, asked, blocked_seconds, usage()
        )

    def _pending_keys(self, engines: dict[str, Engine]) -> dict[str, list[str]]:
        pending = {group: list(engine.pending) for group, engine in engines.items()}
        if sum(map(len, pending.values())) > _MOST_KEYS:
            return {group: [EVERY_KEY] for group in pending}
        known = self._digests
        self._digests = {key: known.get(key) or _digest_of(key) for keys in pending.values() for key in keys}
        return {group: [self._digests[key] for key in keys] for group, keys in pending.items()}

    def _gpu_waits(self, engines: dict[str, Engine], where: str, now: float) -> list[Wait]:
        """Report operations that were matched but that the GPU has not finished. Only events show who holds them up."""
        waits, seen = [], {}
        for group, engine in engines.items():
            if (unfinished := unfinished_gpu_work(engine)) is None:
                continue
            launch, has_begun = unfinished
            seen[unfinished] = since = self._gpu_seen.get(unfinished, now)
            if now - since < _LONG_WAIT_SECONDS:
                continue
            if has_begun:
                key, what = f"GPU {launch.number}", f"the GPU's part of {launch.what}"
            else:
                group, key, what = "", OWN_GPU, f"its own GPU's kernels, queued before {launch.what}"
            waits.append(Wait(group, key, STRICT, what, where, now - since))
        self._gpu_seen = seen
        return waits

    def _step_seconds(self) -> float | None:
        ends = [end for end in self._step_ends if end[1]]
        return (ends[-1][0] - ends[0][0]) / (ends[-1][1] - ends[0][1]) if len(ends) > 1 else None
