"""The engine, which negotiates and runs the operations of one process set.

[Note: Negotiation cycle]
Ranks may request the same operations in different orders. In a cycle, every rank sends every other its request list,
which holds the requests that it has made since the last cycle. Each rank gives the same lists to its own planner, so
all ranks reach the same decision about what to run next, and run it. A rank with new requests starts a cycle, and a
rank that has pending operations listens for one. An idle job runs no cycles.
"""

from __future__ import annotations

import collections
import contextlib
import marshal
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from threading import current_thread, get_ident
from time import monotonic, perf_counter
from typing import Any, ClassVar

import torch

from horovod._control import JOIN, STRICT, priority_of, shadows_others
from horovod._control.rpc import TICK_SECONDS
from horovod._core.engine import tracing
from horovod._core.engine.batches import batches_of
from horovod._core.engine.operation import Operation, explain
from horovod._core.engine.planner import ELSEWHERE, Action, Key, Matched, RequestList, RequestMatcher, Withdrawn
from horovod._core.engine.uncompiled import uncompiled
from horovod._core.timing import timer
from horovod._core.transport import MARSHAL_VERSION, Communicator, SideStreams
from horovod._errors import ArgumentError, DeadlockError, HorovodInternalError, MismatchError
from horovod._torch_private import current_graph_task, is_profiling

_REQUESTS_PER_CYCLE = 64  # With their inline payloads, this many requests fit in the cache and in one message.
_BARE_REQUESTS_IN_ALL = 2**13  # Requests without a detail are short, so all ranks together may send this many.
# The progress thread leaves small requests unsent while more keep coming, so that a burst stays whole. It sends them
# after a pause of the first length, or when the oldest has waited for the second.
_PAUSE_SECONDS = 1e-3
_LINGER_SECONDS = 5e-3
_DEFER_SECONDS = 0.25
_request_of = operator.attrgetter("key", "spec", "rule", "detail")
_detail_of = operator.attrgetter("detail")
_rule_of = operator.attrgetter("rule")
_UNTRACED = contextlib.nullcontext()
_SHUT_DOWN = HorovodInternalError("Horovod has been shut down on this rank")


def is_training_thread(thread: int) -> bool:
    """Whether the calling thread, whose id is `thread`, does the training.

    On a GPU, autograd runs the training thread's backward pass on a thread of its own, which counts too.
    """
    return thread == Engine.training_thread or current_graph_task() >= 0


class Engine:
    """Runs the operations of one process set. It may be used from several threads.

    One thread at a time, the driver, runs negotiation cycles on behalf of all. A thread that waits for an operation
    becomes the driver. A background progress thread drives only while operations are pending and nobody waits.
    """

    # The rank counts as blocked when this thread is. Another thread, such as a logger's, may block while training goes
    # on.
    training_thread = threading.main_thread().ident
    # Each gets every operation of this process that has completed or failed. It runs under a lock, and must not block.
    listeners: ClassVar[list[Callable[[Operation], None]]] = []
    before_gpu_submit: ClassVar[Callable[[], None]] = lambda: None  # runtime/mixed_apis.py sets it

    def __init__(self, ranks: Sequence[int], connect: Callable[[Callable[[], None]], Communicator]) -> None:
        self.ranks = ranks
        self.joins = 0  # the number of completed join() calls
        self.failure: BaseException | None = None
        self.waiters: dict[int, Operation] = {}  # by thread
        self.pending: dict[Key, Operation] = {}
        self.is_probed = False  # It answers its peers' cycles even while nothing is pending, to learn their requests.
        self.outside_waiters: dict[int, Operation] = {}  # by thread: waits for its members that it does not run
        # The watchdog reads the next three attributes, and sets the fourth.
        self.users: set[threading.Thread] = set()  # those that have made requests; a later one may reuse an ident
        self.is_moving = False  # an operation is executing
        self.shadowed = 0  # the number of operations that this rank has shadowed
        self.explain_loss: Callable[[], str | None] = lambda: None
        self._matcher = RequestMatcher(len(ranks))
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._has_work = threading.Condition(self._lock)
        self._unsent: list[Operation] = []  # requests for the next cycle
        self._send_by = 0.0  # the time at which the progress thread stops waiting for more of them
        self._submitted_at = 0.0  # the time of the latest request
        self._most_requests = max(_REQUESTS_PER_CYCLE, _BARE_REQUESTS_IN_ALL // len(ranks))
        self._no_details: dict[int, Any] = dict.fromkeys(range(len(ranks)))
        self._blocked_on: Key | None = None  # the wait to announce in the next cycle
        self._uncollected: dict[Key, Operation] = {}  # finished operations whose names are still taken
        self._numbers: collections.Counter[str] = collections.Counter()  # the next unnamed number, by kind
        self._side_streams: dict[int, SideStreams] = collections.defaultdict(SideStreams)  # by stream_index
        self._driver: int | None = None  # the thread that is running a cycle
        self._listening = False
        self._closed = False
        self._progress: threading.Thread | None = None
        self.communicator = connect(self._keep_waiting)
        self._control = self.communicator.control

    def run(self, operation: Operation, is_traced: bool = False) -> Any:
        """Submit an operation, wait for it, and return its result.

        If nothing else is in flight, this takes one cycle on the calling thread.
        """
        self.users.add(current_thread())
        thread = get_ident()
        if (tracing.recorder or is_profiling()) and not is_traced:
            with tracing.calling(operation, is_blocking=True):
                return self.run(operation, is_traced=True)
        with self._lock:
            alone = self._driver is None and not self.pending and not self._matcher.unmatched
            self._register(operation, thread)
            self.waiters[thread] = operation
            if alone:
                self._driver = thread
            else:
                self._unsent.append(operation)
                self._send_by = 0.0
        is_timed = (operation.rule > STRICT or is_training_thread(thread)) and timer.start_wait()
        try:
            if alone:
                self._drive(thread, operation)
            if not operation.done:
                self._wait(operation, thread, announced=alone)
        finally:
            if is_timed:
                timer.end_wait(True, operation.rule <= STRICT)
            self.waiters.pop(thread, None)
            if self.pending or self.is_probed:
                self._hand_over_to_progress()
        if self._uncollected:
            self._uncollected = {}
        return operation.collect()

    def submit(self, operation: Operation, is_traced: bool = False) -> None:
        """Queue an operation and return at once. The progress thread runs it unless another thread waits first."""
        self.users.add(current_thread())
        if (tracing.recorder or is_profiling()) and not is_traced:
            with tracing.calling(operation, is_blocking=False):
                return self.submit(operation, is_traced=True)
        if operation.order is not None:
            Engine.before_gpu_submit()
        with self._lock:
            self._register(operation, None)
            self._unsent.append(operation)
            self._submitted_at = now = monotonic()
            # A small request that follows others goes with them. To wake a thread for it would cost more than the call.
            if not operation.can_linger or len(self._unsent) == 1:
                delay = _DEFER_SECONDS if operation.is_deferred else _LINGER_SECONDS
                self._send_by = now + delay if operation.can_linger else now
                self._start_progress()

    def flush(self) -> None:
        """Have the progress thread send the requests that linger or are deferred."""
        with self._lock:
            self._send_by = 0.0
            if self.failure is None and (self._unsent or self.is_probed):
                self._start_progress()

    def declare_blocked_elsewhere(self) -> None:
        """Report that training is blocked in another process set, so that the planner may withdraw requests."""
        with self._lock:
            if self.failure is None:
                self._blocked_on = ELSEWHERE
                self._start_progress()

    def _start_progress(self) -> None:
        if self._listening:
            self._wake_driver()
        if self._progress is None:
            self._progress = threading.Thread(target=self._make_progress, name="roundel-progress", daemon=True)
            self._progress.start()
        self._has_work.notify()

    def wait(self, operation: Operation) -> Any:
        """Return the result of a submitted operation once it is done, or raise its error."""
        if not operation.done:
            thread = get_ident()
            self._refuse_reentry(thread)
            self.waiters[thread] = operation
            is_timed = is_training_thread(thread) and timer.start_wait()
            try:
                with self._traced_wait(operation):
                    self._wait(operation, thread, announced=False)
            finally:
                if is_timed:
                    timer.end_wait(True, operation.rule <= STRICT)
                self.waiters.pop(thread, None)
                if self.pending or self.is_probed:
                    self._hand_over_to_progress()
        if self._uncollected.get(operation.key) is operation:  # This repeats poll(), to save a call for each handle.
            self._uncollected.pop(operation.key, None)
        return operation.collect()

    def wait_until(self, operation: Operation, deadline: float) -> bool:
        """Wait while another thread runs a submitted operation, and return whether it was done by the deadline."""
        self.flush()
        with self._lock:
            while not operation.done and self._driver != get_ident() and monotonic() < deadline:
                self._changed.wait(_PAUSE_SECONDS)
        return operation.done

    def poll(self, operation: Operation) -> bool:
        """Whether a submitted operation is done, on the GPU too. If it is, its name may be used again."""
        if not operation.is_ready():
            return False
        # This needs no lock, since nobody else can take the name while this operation holds it.
        if self._uncollected.get(operation.key) is operation:
            self._uncollected.pop(operation.key, None)
        return True

    def fail(self, cause: BaseException) -> None:
        """Make every pending and future operation raise. It may be called from any thread."""
        with self._lock:
            self.failure = self.failure or cause
            if self._driver is None:  # Otherwise the driver does this when it notices the failure.
                self._fail_pending()

    def wait_for_devices(self) -> None:
        """Wait until the GPU has finished this process set's operations so far. Raise if the engine has failed."""
        self.communicator.devices.synchronize(self._keep_waiting)
        self._keep_waiting()

    def close(self) -> None:
        self.fail(_SHUT_DOWN)
        with self._lock:
            while self._driver not in (None, get_ident()):
                self._changed.wait(TICK_SECONDS)
            self._disconnect()
        if self._progress is not None:
            self._progress.join()  # See [Note: Threads at exit].
        # Closing a device's transport is slow, so it is done outside the lock.
        self.communicator.devices.close(is_broken=self.failure is not _SHUT_DOWN)

    def _traced_wait(self, operation: Operation) -> contextlib.AbstractContextManager[None]:
        if tracing.recorder or is_profiling():
            return tracing.calling(operation, is_blocking=True)
        return _UNTRACED

    def _register(self, operation: Operation, blocking_thread: int | None) -> None:
        """Give an operation its key and add it to `pending`, or raise. The caller holds the lock."""
        kind, name = operation.kind, operation.name
        if self.failure is not None:
            if self._driver is None:
                self._disconnect()
            operation.key = (kind, self._numbers[kind] if name is None else name)
            raise self._error_for(operation)
        if self._driver is not None:
            self._refuse_reentry(blocking_thread)
        if operation.order is not None and operation.order.is_captured:
            self.communicator.devices.check_capture(operation.stream_index)
        if name is None:
            name = self._numbers[kind]
            self._numbers[kind] = name + 1
        operation.key = key = (kind, name)
        if key in self.pending or key in self._uncollected:
            raise ArgumentError(
                f"{operation.describe()} is a duplicate: that name is still in flight. "
                "Synchronize its handle first, or use another name."
            )
        self.pending[key] = operation

    def _refuse_reentry(self, thread: int | None) -> None:
        if thread is not None and thread == self._driver:
            raise ArgumentError(
                "A blocking collective was called from inside another, as from a signal handler or a compressor. "
                "Set a flag there, and make the call from the training loop."
            )

    def _hand_over_to_progress(self) -> None:
        with self._lock:
            self._has_work.notify()

    def _wait(self, operation: Operation, thread: int, announced: bool) -> None:
        with self._lock:
            if not announced and not operation.done:
                if shadows_others(operation.rule) or is_training_thread(thread):
                    self._blocked_on = operation.key
                self._wake_driver()
        while True:
            with self._lock:
                while self._driver is not None and not operation.done:
                    self._changed.wait(TICK_SECONDS)
                if operation.done:
                    return
                self._driver = thread
            self._drive(thread)

    def _make_progress(self) -> None:
        thread = get_ident()
        while True:
            with self._lock:
                while not self.failure:
                    if self._driver or self.waiters or not (self.pending or self._blocked_on or self.is_probed):
                        self._has_work.wait()
                    elif self._unsent and not self._blocked_on and (left := self._time_to_linger()) > 0:
                        self._has_work.wait(left)
                    else:
                        break
                if self.failure:
                    return
                self._driver = thread
            self._drive(thread)

    def _time_to_linger(self) -> float:
        pause = _DEFER_SECONDS if self._unsent[-1].is_deferred else _PAUSE_SECONDS
        return min(self._send_by, self._submitted_at + pause) - monotonic()

    def _wake_driver(self) -> None:
        if self._listening and (self._unsent or self._blocked_on):
            self._listening = False
            self._control.wake()

    @uncompiled
    def _drive(self, thread: int, only: Operation | None = None) -> None:
        """Run one cycle, and then give up the driver's role. `only` is the operation, if no other is in flight."""
        try:
            if only is None:
                self._run_cycle()
            else:
                self._run_alone(only, thread)
        except BaseException as error:
            # This rank is now out of step with its peers.
            interrupted = not isinstance(error, Exception)
            is_loss = isinstance(error, HorovodInternalError)
            cause = self.explain_loss() if is_loss and self.failure is None and self.pending else None
            with self._lock:
                self.failure = self.failure or (HorovodInternalError(cause) if cause else error)
                self._listening = False
                # Ctrl-C is on its way to the peers too. They should see that first, and not a lost rank.
                if not interrupted:
                    self._disconnect()
            if interrupted or (thread in self.waiters and not is_loss):
                raise
        finally:
            with self._lock:
                self._driver, self._listening = None, False
                if self.failure is not None:
                    self._fail_pending()
                elif self.pending or only is None or len(self.waiters) > 1:
                    self._changed.notify_all()

    def _run_alone(self, operation: Operation, thread: int) -> None:
        """Run a cycle for one blocking operation. If every rank asks for just that one, the planner is skipped."""
        key, spec, operation.posted = operation.key, operation.spec, True
        blocked = thread == self.training_thread or shadows_others(operation.rule) or is_training_thread(thread)
        request_list: Any = (((key, spec, operation.rule, operation.detail),), key if blocked else None)
        own = marshal.dumps(request_list, MARSHAL_VERSION)
        messages = self._control.exchange(own)
        if messages.count(own) == len(messages):
            details = self._same_details(operation)
        else:
            details = {}
            for rank, message in enumerate(messages):
                if message == own:
                    details[rank] = operation.detail
                    continue
                requests = marshal.loads(message)[0]
                if len(requests) != 1 or requests[0][0] != key or requests[0][1] != spec:
                    self._run_planned(messages, own, request_list)
                    return
                details[rank] = requests[0][3]
        # Every rank made the same request, so the planner would match it and keep no state.
        self._execute(operation, details)
        self._complete(operation)

    def _same_details(self, operation: Operation) -> dict[int, Any]:
        """Return the details of an operation for which every rank sent the same request."""
        if operation.detail is None or operation.omits_equal_details:
            return self._no_details
        return dict.fromkeys(self._no_details, operation.detail)

    def _run_cycle(self) -> None:
        """Run a cycle for all unsent requests. If every rank sends the same list, the planner is skipped."""
        fresh, blocked_on = self._next_requests()
        request_list: Any = (tuple(map(_request_of, fresh)), blocked_on)
        own, has_unmatched = marshal.dumps(request_list, MARSHAL_VERSION), bool(self._matcher.unmatched)
        messages = self._control.exchange(own, has_unmatched)
        if has_unmatched or messages.count(own) != len(messages):
            self._run_planned(messages, own, request_list)
            return
        # The planner would match them all, in this order, and keep no state.
        if any(map(_rule_of, fresh)):
            fresh.sort(key=lambda operation: priority_of(operation.rule))
        with torch.inference_mode(False), torch.no_grad():  # See _run_planned.
            self._run_matched(fresh, self._same_details)

    def _next_requests(self) -> tuple[list[Operation], Key | None]:
        """Wait until a cycle is due. Return the operations to request in it, and the wait to announce."""
        with self._lock:
            self._listening = quiet = not self._unsent and not self._blocked_on
        if quiet:
            self._control.listen()
        with self._lock:
            self._listening = False
            fresh, blocked_on = self._unsent[: self._most_requests], None
            if any(map(_detail_of, fresh)):
                del fresh[_REQUESTS_PER_CYCLE:]
            del self._unsent[: len(fresh)]
            if not self._unsent:
                blocked_on, self._blocked_on = self._blocked_on, None
        for fresh_operation in fresh:
            fresh_operation.posted = True
        return fresh, blocked_on

    def _run_planned(self, messages: Sequence[bytes], own: bytes, request_list: RequestList) -> None:
        """Give a cycle's messages to the planner, and carry out its plan. `own` is this rank's `request_list`."""
        table = [request_list if other == own else marshal.loads(other) for other in messages]
        ready: dict[Operation, dict[int, Any]] = {}  # a run of operations that every rank has requested
        # These operations may belong to other threads, so this thread's autograd modes must not apply to them.
        with torch.inference_mode(False), torch.no_grad():
            for action in self._matcher.advance(table):
                if isinstance(action, Matched) and len(action.details) == len(table):
                    ready[self.pending[action.key]] = action.details
                    continue
                self._run_matched(ready, ready.__getitem__)
                ready.clear()
                self._carry_out(action)
            self._run_matched(ready, ready.__getitem__)

    def _run_matched(self, operations: Iterable[Operation], details_of: Callable[[Operation], dict[int, Any]]) -> None:
        """Run operations that every rank has requested, in batches where they allow it."""
        for batch in batches_of(operations):
            if len(batch) == 1:
                self._execute(batch[0], details_of(batch[0]))
                self._complete(batch[0])
                continue
            self.is_moving, start = True, perf_counter()
            recorder = tracing.recorder
            with recorder.executing(batch) if recorder else _UNTRACED:
                batch[0].execute_batch(self.communicator, batch)
            self.is_moving = False
            timer.moved += perf_counter() - start
            self._complete(*batch)

    def _carry_out(self, action: Action) -> None:
        """Act on a mismatch, a withdrawal, or a match that some rank shadows."""
        if (operation := self._posted(action.key)) is None:
            if isinstance(action, Matched):
                self._shadow(action)
            return
        if isinstance(action, Matched):
            self._execute(operation, action.details)
        elif isinstance(action, Withdrawn):
            operation.withdrawn = True
        else:
            operation.error = explain(action, operation, self.ranks)
        self._complete(operation)

    def _posted(self, key: Key) -> Operation | None:
        operation = self.pending.get(key)
        return operation if operation is not None and operation.posted else None

    def _shadow(self, action: Matched) -> None:
        """Take part in an operation that this rank has not requested, through its pending one of highest priority."""
        with self._lock:
            waiting = max(self.pending.values(), key=lambda operation: operation.rule)
        self.shadowed += 1
        substitute = waiting.shadow(action.key, action.spec)
        substitute.key, substitute.order = action.key, substitute.order or waiting.order
        self._execute(substitute, action.details)
        waiting.error = waiting.error or substitute.error

    def _execute(self, operation: Operation, details: dict[int, Any]) -> None:
        self.is_moving, start = True, perf_counter()
        try:
            if operation.order is None and tracing.recorder is None:
                operation.result = operation.execute(self.communicator, details)
            else:
                self._execute_in_context(operation, details)
        except MismatchError as error:
            operation.error = error
        self.is_moving = False
        timer.moved += perf_counter() - start
        timer.path = self.communicator.path

    def _execute_in_context(self, operation: Operation, details: dict[int, Any]) -> None:
        """Run an operation that is timed, or that has device tensors and so belongs on the side stream."""
        order, recorder, devices = operation.order, tracing.recorder, self.communicator.devices
        timer.has_gpu_work |= order is not None
        with (
            recorder.executing([operation]) if recorder else _UNTRACED,
            order.running(self._side_streams[operation.stream_index]) if order else _UNTRACED,
        ):
            devices.running, devices.stream_index = operation.describe(), operation.stream_index
            try:
                operation.result = operation.execute(self.communicator, details)
            finally:
                devices.end_operation()

    def _complete(self, *operations: Operation) -> None:
        with self._lock:
            awaited = self.waiters.values()
            for operation in operations:
                key = operation.key
                del self.pending[key]
                if self._blocked_on == key:
                    self._blocked_on = None
                if operation.rule == JOIN:
                    self._numbers.clear()
                    self.joins += 1
                elif isinstance(operation.name, str) and operation not in awaited:
                    self._uncollected[key] = operation
            self._mark_done(operations)

    def _mark_done(self, operations: Iterable[Operation]) -> None:
        for operation in operations:
            operation.done = True
            timer.completed += 1
            for source in operation.sources:
                timer.bytes += source.nbytes
            if operation.on_done is not None:
                operation.on_done()
            for listener in self.listeners:
                listener(operation)

    def _keep_waiting(self) -> None:
        if self.failure is not None:
            raise HorovodInternalError(str(self.failure))

    def _fail_pending(self) -> None:
        for operation in self.pending.values():
            operation.error = self._error_for(operation)
        self._mark_done(self.pending.values())
        self.pending.clear()
        self._unsent.clear()
        self._changed.notify_all()
        self._has_work.notify()

    def _disconnect(self) -> None:
        """Close the connections, so that peers know that this rank will not answer again."""
        if not self._closed:
            self._closed = True
            self.communicator.disconnect()

    def _error_for(self, operation: Operation) -> BaseException:
        failure = self.failure
        if isinstance(failure, HorovodInternalError | DeadlockError):
            return type(failure)(f"{operation.describe()} failed: {failure}")
        error = RuntimeError(
            f"{operation.describe()} cannot run, because an earlier collective was cut short by {failure!r}. "
            "Call shutdown() and init() on every rank to go on."
        )
        error.__cause__ = failure
        return error
