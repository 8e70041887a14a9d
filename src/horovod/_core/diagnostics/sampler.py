"""Sampling this rank's engines and stacks from the watchdog's thread, so that collectives need not report anything."""

from __future__ import annotations

import collections
import hashlib
import math
import threading
import weakref
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from horovod._control import STRICT, shadows_others
from horovod._control.health import ANY_RANK, EVERY_KEY, OWN_GPU, Status, StepTime, Usage, Wait
from horovod._core.diagnostics.stacks import (
    describe_activity,
    describe_site,
    is_delegating,
    is_native,
    locate,
    stacks_of,
)
from horovod._core.engine import Engine, Operation
from horovod._core.progress import progress
from horovod._core.timing import timer
from horovod._core.transport import CallLog, Stage, Unfinished, accelerator, is_capturing

_WINDOW_SAMPLES = 200
_LONG_WAIT_SECONDS = 0.9
_MOST_STEP_TIMES = 16  # in a heartbeat, on average
_SCATTER = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio
# These keep a heartbeat below the limit on a message's size, whatever the names are.
_MOST_KEYS = 500_000
_LONGEST_DESCRIPTION = 300


def _digest_of(key: object) -> str:
    if key == (ANY_RANK, None):
        return ANY_RANK
    return hashlib.blake2b(repr(key).encode(), digest_size=8).hexdigest()


def usage() -> Usage:
    could_compress = progress.sends_whole_gradients
    return timer.usage()._replace(could_compress=could_compress, is_torch_script=progress.is_torch_script)


def take_step_times() -> list[StepTime]:
    """Return some of the steps since the last call. See Status.step_times."""
    steps = [timer.recent_steps.popleft() for _ in range(len(timer.recent_steps))]
    stride = 1 << (max(len(steps) - 1, 0) // _MOST_STEP_TIMES).bit_length()
    # Multiples of the stride would always meet, or always miss, something that a script does every few steps.
    chosen = [step for step in steps if not (step.number * _SCATTER >> 32) % stride]
    return [StepTime(step.number, *(round(part, 6) for part in step[1:])) for step in chosen]


def call_logs(engines: dict[str, Engine]) -> dict[str, CallLog]:
    """Return the engines' logs that have a call, by the name of their group."""
    return {
        name or group: log
        for group, engine in engines.items()
        for name, log in list(engine.communicator.devices.logs.items())
        if log.issued
    }


def _oldest_unfinished(log: CallLog) -> Unfinished | None:
    try:
        return log.oldest_unfinished()
    except RuntimeError:  # This is a CUDA error, which the training thread is about to raise.
        return None


def has_unfinished_gpu_work(engine: Engine) -> bool:
    unfinished = [_oldest_unfinished(log) for log in call_logs({"": engine}).values()]
    return any(unfinished)


def _allocated_on_gpu() -> int:
    return int(accelerator.memory_allocated()) if accelerator.is_initialized() and not is_capturing() else 0


timer.read_gpu_memory = _allocated_on_gpu


class StatusSampler:
    """Builds the status in each heartbeat: what this rank waits for, since when, and at which line."""

    def __init__(self) -> None:
        self._samples: collections.deque[bool] = collections.deque(maxlen=_WINDOW_SAMPLES)
        self._step_ends: collections.deque[tuple[float, int]] = collections.deque(maxlen=_WINDOW_SAMPLES // 4)
        # The references are weak, so that an operation's tensors are freed when the script drops them.
        self._first_seen: dict[tuple[weakref.ref[Operation], int], float] = {}
        self._calls_seen: dict[Unfinished, float] = {}
        self._digests: dict[object, str] = {}  # of the keys in the last heartbeat
        self._blockage: tuple[Any, float] = (None, 0.0)
        self.watched_logs: dict[str, CallLog] = {}  # of PyTorch's own groups, by name
        self._finished = (-1, -1)  # the numbers of steps and collectives at the last sample
        self._active_at = self._longest_pause = 0.0

    def sample(self, engines: Sequence[Engine], now: float) -> None:
        self._samples.append(timer.is_waiting or any(engine.waiters or engine.outside_waiters for engine in engines))
        for log in list(self.watched_logs.values()):
            _oldest_unfinished(log)
        if self._finished != (finished := (progress.steps, timer.completed)):
            if self._finished[0] > 0:
                self._longest_pause = max(self._longest_pause, now - self._active_at)
            self._finished, self._active_at = finished, now
        for engine in engines:
            has_unfinished_gpu_work(engine)  # This releases the events and the tensors of finished calls.
        if not self._step_ends or self._step_ends[-1][1] != progress.steps:
            self._step_ends.append((now, progress.steps))

    def status(self, engines: dict[str, Engine], now: float) -> Status:
        users = {Engine.training_thread, threading.main_thread().ident}
        waiting_now = set[int]()
        for engine in engines.values():
            engine.users -= engine.users.copy().difference(threading.enumerate())
            users.update(thread.ident for thread in engine.users.copy())
            waiting_now.update(engine.waiters | engine.outside_waiters)
        stacks = stacks_of(users | waiting_now)
        training = stacks.get(Engine.training_thread or 0)
        waits, first_seen, waiting_threads = [], {}, set[int]()
        for group, engine in engines.items():
            waiters = engine.waiters | engine.outside_waiters
            waiters = {thread: waiter for thread, waiter in waiters.items() if not waiter.done}
            waiting_threads.update(waiters)
            oldest = list(engine.pending.values())[:1]  # This is reported for a rank that polls and never waits.
            for thread, operation in waiters.items() or [(0, pending) for pending in oldest]:
                # A rank that shadows the others' operations while it waits, as in join(), is not stalled.
                mark = weakref.ref(operation), engine.shadowed if shadows_others(operation.rule) else 0
                since = first_seen[mark] = self._first_seen.get(mark, now)
                where = locate(stacks.get(thread), training)
                what = operation.describe()[:_LONGEST_DESCRIPTION]
                waits.append(Wait(group, _digest_of(operation.key), operation.rule, what, where, now - since))
        self._first_seen = first_seen
        logs = call_logs(engines) | self.watched_logs
        line = locate(training)
        waits += self._waits_in_logs(logs, line, now)
        reached = {group: log.reached for group, log in logs.items()}

        has_native = any(thread in stacks and is_native(stacks[thread]) for thread in waiting_threads)
        others = [stacks[thread] for thread in users - waiting_threads if thread in stacks]
        could_act = not all(is_delegating(stack, has_native) for stack in others)
        is_blocked = waiting_threads and not could_act and not any(engine.is_moving for engine in engines.values())
        if not is_blocked or self._blockage[0] != set(first_seen):
            self._blockage = (set(first_seen) if is_blocked else None), now
        is_long = any(wait.seconds >= _LONG_WAIT_SECONDS for wait in waits)
        asked = self._pending_keys(engines if is_long else {})
        fraction = sum(self._samples) / max(1, len(self._samples))
        waits.sort(key=lambda wait: -wait.seconds)
        blocked_seconds = now - self._blockage[1]
        return Status(
            steps=progress.steps,
            step_seconds=self._step_seconds(),
            waiting_share=fraction,
            where=line,
            waits=waits,
            asked=asked,
            blocked_seconds=blocked_seconds,
            usage=usage(),
            reached=reached,
            doing=describe_activity(training),
            seconds_since_step=None if timer.last_step_at is None else perf_counter() - timer.last_step_at,
            idle_seconds=now - self._active_at,
            longest_pause=self._longest_pause,
            memory=timer.memory,
        )

    def _pending_keys(self, engines: dict[str, Engine]) -> dict[str, list[str]]:
        pending = {group: list(engine.pending) for group, engine in engines.items()}
        if sum(map(len, pending.values())) > _MOST_KEYS:
            return {group: [EVERY_KEY] for group in pending}
        known = self._digests
        self._digests = {key: known.get(key) or _digest_of(key) for keys in pending.values() for key in keys}
        return {group: [self._digests[key] for key in keys] for group, keys in pending.items()}

    def _waits_in_logs(self, logs: dict[str, CallLog], present_line: str, now: float) -> list[Wait]:
        """Report the calls that the GPU or Gloo has been in for a while. See [Note: Watching calls]."""
        found = {group: unfinished for group, log in logs.items() if (unfinished := _oldest_unfinished(log))}
        self._calls_seen = {unfinished: self._calls_seen.get(unfinished, now) for unfinished in found.values()}
        by_stage: dict[Stage, list[Wait]] = {stage: [] for stage in Stage}
        for group, unfinished in found.items():
            call, stage = unfinished
            seconds, where = now - self._calls_seen[unfinished], describe_site(call.site) if call.site else present_line
            if seconds < _LONG_WAIT_SECONDS:
                continue
            if logs[group].is_on_host:
                # A rank that goes on with its steps is not waiting for an asynchronous call.
                seconds = min(seconds, now - self._step_ends[-1][0])
                wait = Wait(group, f"call {call.number}", STRICT, call.what, where, seconds, call.number, None, True)
            elif stage is Stage.QUEUED:
                wait = Wait("", OWN_GPU, STRICT, f"its own GPU's kernels, queued before {call.what}", where, seconds)
            else:
                what = f"the GPU's part of {call.what}{' or later kernels' if stage is Stage.RUNNING_OR_DONE else ''}"
                timeout = logs[group].timeout if logs[group].timeout < math.inf else None
                wait = Wait(group, f"GPU {call.number}", STRICT, what, where, seconds, call.number, timeout)
            by_stage[stage].append(wait)
        # One group's call can be queued behind another's, and then only the one in front shows who is late.
        return by_stage[Stage.RUNNING] or by_stage[Stage.RUNNING_OR_DONE] or by_stage[Stage.QUEUED]

    def _step_seconds(self) -> float | None:
        ends = [end for end in self._step_ends if end[1]]
        return (ends[-1][0] - ends[0][0]) / (ends[-1][1] - ends[0][1]) if len(ends) > 1 else None
