"""Timing operations for the timeline, the report and torch.profiler. None of it runs unless one of them is on."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from horovod._control import priority_of, shadows_others
from horovod._control.health import Usage

if TYPE_CHECKING:
    from horovod._core.engine.operation import Operation


class Span(NamedTuple):
    name: str
    category: str
    thread: str  # empty for a span that may overlap others in any way
    start: float
    end: float
    facts: dict[str, Any] | None = None


class _ThreadState(threading.local):
    copying_since = 0.0


class Recorder:
    """Collects spans for the timeline, and totals for the report."""

    def __init__(self, count_steps: Callable[[], int]) -> None:
        self._count_steps = count_steps
        self.spans: collections.deque[Span] | None = None  # is set while a timeline is being recorded
        self._here = _ThreadState()
        self._moving_since: dict[int, float] = {}  # by thread
        self._moved_seconds = 0.0
        self._usage, self._since, self._first_step = Usage(), perf_counter(), self._count_steps()
        self._is_warm = False

    def usage(self) -> Usage:
        return self._usage

    def note(self, name: str, category: str, start: float, end: float, facts: dict[str, Any] | None = None) -> None:
        if (spans := self.spans) is not None:
            spans.append(Span(name, category, threading.current_thread().name, start, end, facts))

    @contextlib.contextmanager
    def launching(self, kind: str) -> Iterator[None]:
        """Time the host's part of a call that goes straight to NCCL."""
        start = perf_counter()
        with self.blocked_in(kind, 0, is_training=True):
            self._usage = self._usage._replace(has_gpu_work=True)
            yield
        self.note(f"{kind} (host time)", kind.split()[0].replace("_", "").upper(), start, perf_counter())

    @contextlib.contextmanager
    def blocked_in(self, label: str, priority: int, is_training: bool) -> Iterator[None]:
        start = perf_counter()
        # The totals start again after the first step, since start-up and that step are not typical.
        if not self._is_warm and self._count_steps() > self._first_step:
            self._since = self._since + self._usage.seconds if self._usage.seconds else start
            self._usage, self._first_step, self._is_warm = Usage(), self._count_steps(), True
        moved = self._moved_by(start)
        try:
            yield
        finally:
            end, usage = perf_counter(), self._usage
            self.note(f"blocked in {label}", "BLOCKED", start, end)
            if is_training or priority:
                transfer = min(end - start, self._moved_by(end) - moved)
                self._usage = usage._replace(
                    steps=max(1, self._count_steps() - self._first_step + bool(priority)) * self._is_warm,
                    seconds=end - self._since,
                    transfer=usage.transfer + transfer,
                    waiting=usage.waiting + end - start - transfer,
                    calls=usage.calls + (not priority),
                )

    @contextlib.contextmanager
    def executing(self, operations: Sequence[Operation], path: str) -> Iterator[None]:
        """Time one operation, or a batch. Every member of a batch gets a span that covers the whole transfer."""
        start = self._here.copying_since = self._moving_since[threading.get_ident()] = perf_counter()
        names = [(_label(operation), operation.kind.upper().replace(" ", "_")) for operation in operations]
        for operation, (label, kind) in zip(operations, names, strict=True):
            if (since := operation.requested_at) and (spans := self.spans) is not None:
                spans.append(Span(f"{label}: waiting for peers", f"NEGOTIATE_{kind}", "", since, start))
        try:
            yield
        finally:
            end = perf_counter()
            self._moved_seconds += end - self._moving_since.pop(threading.get_ident())
            is_on_gpu = operations[0].order is not None
            self._usage = self._usage._replace(path=path, has_gpu_work=self._usage.has_gpu_work or is_on_gpu)
            if self._here.copying_since > start:
                self._end_copying(end)
            for label, kind in names:
                self.note(f"{label} (host time)" if is_on_gpu else label, kind, start, end)

    @contextlib.contextmanager
    def bucket(self, names: Sequence[str]) -> Iterator[None]:
        start = self._here.copying_since = perf_counter()
        try:
            yield
        finally:
            self._end_copying(end := perf_counter())
            self._here.copying_since = 0.0
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            self.note(f"bucket: {names[0]}{more}", "BUCKET", start, end, {"tensors": list(names)})

    def transfer(self, collective: Callable[..., Any], data: Any, *arguments: Any) -> Any:
        tensors = data if isinstance(data, list) else [data]
        self._end_copying(start := perf_counter())
        try:
            return collective(data, *arguments)
        finally:
            end = self._here.copying_since = perf_counter()
            self.note("transfer", "TRANSFER", start, end, {"bytes": sum(tensor.nbytes for tensor in tensors)})

    def _end_copying(self, now: float) -> None:
        if self._here.copying_since:
            self.note("copying", "COPY", self._here.copying_since, now)

    def _moved_by(self, now: float) -> float:
        return self._moved_seconds + sum(now - since for since in list(self._moving_since.values()))


recorder: Recorder | None = None


class _TimedTransport:
    """Wraps a transport, and records each of its collectives as a span."""

    def __init__(self, transport: Any, recorder: Recorder) -> None:
        self._transport, self._recorder = transport, recorder

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._transport, name)
        return (lambda *arguments: self._recorder.transfer(found, *arguments)) if callable(found) else found


def instrument(transport: Any) -> Any:
    return transport if recorder is None else _TimedTransport(transport, recorder)


@contextlib.contextmanager
def calling(operation: Operation, is_blocking: bool, is_training: bool = False) -> Iterator[None]:
    operation.requested_at = operation.requested_at or perf_counter()
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.profiler.record_function(f"horovod::{_label(operation)}"))
        if recorder is not None and is_blocking:
            stack.enter_context(recorder.blocked_in(_label(operation), priority_of(operation.rule), is_training))
        yield


def _label(operation: Operation) -> str:
    is_named = isinstance(operation.name, str) or (priority_of(operation.rule) and not shadows_others(operation.rule))
    return f"{operation.kind}.{operation.name}" if is_named else operation.kind
