"""Timing operations for the timeline and torch.profiler. None of it runs unless one of them is on."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from horovod._control import priority_of, shadows_others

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
    """Collects spans for the timeline."""

    def __init__(self, spans: collections.deque[Span]) -> None:
        self.spans = spans
        self._here = _ThreadState()

    def note(self, name: str, category: str, start: float, end: float, facts: dict[str, Any] | None = None) -> None:
        self.spans.append(Span(name, category, threading.current_thread().name, start, end, facts))

    @contextlib.contextmanager
    def launching(self, kind: str) -> Iterator[None]:
        """Time the host's part of a call that goes straight to NCCL."""
        start = perf_counter()
        yield
        self.note(f"{kind} (host time)", kind.split()[0].replace("_", "").upper(), start, perf_counter())

    @contextlib.contextmanager
    def blocked_in(self, label: str) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        finally:
            self.note(f"blocked in {label}", "BLOCKED", start, perf_counter())

    @contextlib.contextmanager
    def executing(self, operations: Sequence[Operation]) -> Iterator[None]:
        """Time one operation, or a batch. Every member of a batch gets a span that covers the whole transfer."""
        start = self._here.copying_since = perf_counter()
        names = [(_label(operation), operation.kind.upper().replace(" ", "_")) for operation in operations]
        for operation, (label, kind) in zip(operations, names, strict=True):
            if since := operation.requested_at:
                self.spans.append(Span(f"{label}: waiting for peers", f"NEGOTIATE_{kind}", "", since, start))
        try:
            yield
        finally:
            end, is_on_gpu = perf_counter(), operations[0].order is not None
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
def calling(operation: Operation, is_blocking: bool) -> Iterator[None]:
    operation.requested_at = operation.requested_at or perf_counter()
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.profiler.record_function(f"horovod::{_label(operation)}"))
        if recorder is not None and is_blocking:
            stack.enter_context(recorder.blocked_in(_label(operation)))
        yield


def _label(operation: Operation) -> str:
    is_named = isinstance(operation.name, str) or (priority_of(operation.rule) and not shadows_others(operation.rule))
    return f"{operation.kind}.{operation.name}" if is_named else operation.kind
