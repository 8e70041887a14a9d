"""The thread that sends this rank's heartbeats, and the handling of the coordinator's commands.

Nothing here runs on the hot path.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import logging
import os
import random
import sys
import threading
import time
from collections.abc import Iterator, Sequence

from horovod._control import STRICT, start_thread
from horovod._control.health import (
    CONNECTING,
    DEADLOCK,
    HEARTBEAT_SECONDS,
    LOST,
    NEXT_GENERATION,
    STALL,
    StallLimits,
    Status,
    Wait,
    checkpoint_report,
    error_report,
)
from horovod._control.rpc import Client, Message, for_at_most
from horovod._core.diagnostics.link_probe import probe_links
from horovod._core.diagnostics.sampler import StatusSampler, call_logs, has_unfinished_gpu_work, take_step_times, usage
from horovod._core.diagnostics.snapshot import take_snapshot
from horovod._core.engine import Engine
from horovod._core.progress import progress
from horovod._core.timing import timer
from horovod._core.transport import CallLog
from horovod._errors import DeadlockError, HorovodInternalError, StallError
from horovod._settings import Settings

_log = logging.getLogger(__name__)
_SAMPLE_SECONDS, _SPARSE_SECONDS = 0.05, 0.3
_GPU_GRACE_SECONDS = 10.0
_STALL_GRACE_SECONDS = 3.0
EXITED = "exited"
_ERRORS = {LOST: HorovodInternalError, DEADLOCK: DeadlockError, STALL: StallError}


class Watchdog:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._sampler = StatusSampler()
        self._lock = threading.Lock()
        self._key = ""
        self._is_elastic = self._is_only_watched = False
        self._engines: dict[str, Engine] = {}
        self._aborts: list[tuple[BaseException, int | None]] = []
        self.are_updates_guarded = False  # Every update of the weights first needs an exchange of all ranks.
        self._status = Status()
        self._is_acknowledged = True
        self._has_logged_error = False
        self._own_wait: tuple[str, str, float] | None = None  # the key, name and start of a wait outside any engine
        self._calls_of_closed: dict[str, int] = {}  # the number of calls on the GPU that each closed group made
        self._gpu_stuck_since: float | None = None
        self._stall: tuple[str, float] | None = None  # the text and time of one that this rank cannot raise
        self.outdated_generation = -1  # the latest generation whose hosts are known to have changed
        client.handlers |= dict.fromkeys(("heard", "change", "abort", "release"), self._on_command)
        client.handlers["check_links"] = self._check_links
        client.on_loss = self._on_coordinator_loss
        client.handlers["snapshot"] = lambda _: self._send_snapshot()
        error_report.address_to(client, self._send_snapshot)
        checkpoint_report.address_to(client)
        self._is_exiting = threading.Event()
        start_thread("roundel-watchdog", self._run, self._is_exiting.set)

    def enter(
        self,
        key: str,
        workers: Sequence[int],
        settings: Settings,
        host: str,
        is_elastic: bool,
        is_only_watched: bool = False,
    ) -> None:
        with self._lock:
            self._key, self._engines, self._aborts, self._is_elastic = key, {}, [], is_elastic
            self._calls_of_closed, self._is_only_watched = {}, is_only_watched
        timer.restart()
        limits = StallLimits(not settings.is_stall_check_off, settings.stall_warning, settings.stall_limit)
        self._tell("enter", key=key, workers=list(workers), host=host, limits=limits, is_only_watched=is_only_watched)

    def leave(self, how: str) -> None:
        """The GPU must have finished this rank's calls."""
        reached = self._calls_of_closed | {group: log.issued for group, log in call_logs(self._engines).items()}
        for group, log in self._sampler.watched_logs.items():  # After hvd.shutdown(), it may make more of these calls.
            reached[group] = log.issued if how == EXITED else sys.maxsize
        status = self._status.without_waits()._replace(steps=progress.steps, usage=usage(), reached=reached)
        self._tell("leave", how=how, status=self._completed(status))

    def watch_calls(self, name: str, log: CallLog) -> None:
        """Report the calls of one of PyTorch's own groups. `name` comes from name_group()."""
        self._sampler.watched_logs = self._sampler.watched_logs | {name: log}

    def unwatch_calls(self, name: str) -> None:
        logs = dict(self._sampler.watched_logs)
        self._calls_of_closed[name] = logs.pop(name).issued
        self._sampler.watched_logs = logs

    def watch(self, name: str, engine: Engine) -> None:
        """`name` comes from name_group()."""
        engine.explain_loss = self._ask_cause
        with self._lock:
            self._engines = self._engines | {name: engine}
        if error := self._abort_for(engine.ranks):
            engine.fail(error)

    def unwatch(self, engine: Engine) -> None:
        with self._lock:
            closed = {name: watched for name, watched in self._engines.items() if watched is engine}
            self._calls_of_closed |= {group: log.issued for group, log in call_logs(closed).items()}
            self._engines = {name: watched for name, watched in self._engines.items() if watched is not engine}

    def is_generation_usable(self, key: str) -> bool:
        """Whether this rank is still in that generation, and nothing has aborted all of it."""
        return key == self._key and not self._client.is_over and all(rank is not None for _, rank in self._aborts)

    def describe_activity(self) -> str:
        """Return the coordinator's table of what each rank is doing, or nothing if it does not answer."""
        with contextlib.suppress(OSError):
            return str(self._client.ask("activity", for_at_most(2)))
        return ""

    def check(self, ranks: Sequence[int]) -> None:
        """Raise if a process set of these ranks, which is still connecting, can no longer succeed."""
        if error := self._abort_for(ranks):
            raise type(error)(str(error))

    def check_generation(self, key: str) -> None:
        """Raise if this rank has left that generation, so that a thread that still connects for it ends."""
        if key != self._key:
            raise HorovodInternalError("the ranks have met again since")

    def between_generations(self) -> contextlib.AbstractContextManager[None]:
        return self._waiting_in(NEXT_GENERATION, "an elastic reset")

    @contextlib.contextmanager
    def connecting(self) -> Iterator[None]:
        """In an elastic job, report a failure to connect. See [Note: Checking the links]."""
        if not self._is_elastic:
            yield
            return
        with self._waiting_in(CONNECTING, "connecting to the other ranks"):
            try:
                yield
            except (HorovodInternalError, OSError) as error:
                # Gloo gives only the text of its error.
                lacks_files = os.strerror(errno.EMFILE) in str(error)
                text = f"too many open files, so raise `ulimit -n` ({error})" if lacks_files else str(error)
                with contextlib.suppress(OSError):
                    self._client.ask("cannot_connect", lambda: None, text=text, is_own_fault=lacks_files)
                raise HorovodInternalError(text) from None

    @contextlib.contextmanager
    def _waiting_in(self, key: str, what: str) -> Iterator[None]:
        self._own_wait = key, what, time.monotonic()
        try:
            yield
        finally:
            self._own_wait = None

    def _check_links(self, command: Message) -> None:
        start_thread("roundel-link-probe", lambda: probe_links(self._client, command["key"], command["workers"]))

    def _abort_for(self, ranks: Sequence[int]) -> BaseException | None:
        return next((error for error, rank in self._aborts if rank is None or rank in ranks), None)

    def _abort(self, error: BaseException, rank: int | None) -> None:
        self._aborts.append((error, rank))
        for engine in self._engines.values():
            if rank is None or rank in engine.ranks:
                engine.fail(error)
        # The training thread may be waiting for kernels that wait for the lost rank. Aborting them lets it go on with a
        # partial sum. That is safe only in an elastic job, where the failed engines make the next commit() raise,
        # or where they keep the next update from happening.
        if self._is_elastic or self.are_updates_guarded:
            for engine in self._engines.values():
                engine.communicator.devices.abort()

    def abort_if_broken(self) -> None:
        """Before a reset that follows a failure, abort this rank's kernels, and peers that may not have noticed it."""
        if failure := next((engine.failure for engine in self._engines.values() if engine.failure), None):
            with self._lock:
                self._abort(failure, None)
            self._tell("broken", key=self._key, text=str(failure))

    def _check_gpus(self, now: float) -> None:
        engines = [engine for engine in self._engines.values() if engine.communicator.devices.is_asynchronous]
        if self._is_elastic:
            failures = (engine.communicator.devices.failure() for engine in engines if engine.failure is None)
            if failure := next(filter(None, failures), None):
                with self._lock:
                    self._abort(HorovodInternalError(failure), None)
            return
        stuck = [engine for engine in engines if engine.failure and has_unfinished_gpu_work(engine)]
        self._gpu_stuck_since = (self._gpu_stuck_since or now) if stuck else None
        if now - (self._gpu_stuck_since or now) > _GPU_GRACE_SECONDS:
            # No exception can reach a thread that waits inside CUDA, and not every launcher ends the other ranks.
            _log.error("The GPU waits in a collective that cannot finish, so this rank exits: %s", stuck[0].failure)
            os._exit(1)

    def _exit_after_stall(self, now: float) -> None:
        """No exception can reach a thread that waits in PyTorch's back end. horovodrun ends the job sooner."""
        if self._stall is not None and now - self._stall[1] > _STALL_GRACE_SECONDS:
            _log.error("%s", self._stall[0])
            os._exit(1)

    def _on_command(self, command: Message) -> None:
        with self._lock:
            if command["type"] == "heard":
                self._is_acknowledged = True
            elif command["type"] == "change":
                self.outdated_generation = command["generation"]
            elif command["type"] == "abort" and command["key"] == self._key:
                self._abort(_ERRORS[command["reason"]](command["text"]), command["rank"])
                if self._is_only_watched and command["reason"] == STALL:
                    self._stall = command["text"], time.monotonic()
            elif command["type"] == "release" and command["key"] == self._key and command["group"] in self._engines:
                self._engines[command["group"]].declare_blocked_elsewhere()

    def _on_coordinator_loss(self, text: str) -> None:
        with self._lock:
            self._abort(HorovodInternalError(text), None)

    def _ask_cause(self) -> str | None:
        """Ask which rank failed first. A transport sees only that a peer left, perhaps because of another."""
        with contextlib.suppress(OSError):
            return self._client.ask("cause", for_at_most(2))
        return None

    def _tell(self, kind: str, **fields: object) -> None:
        with contextlib.suppress(OSError):  # The client's own thread reports a lost coordinator.
            self._client.tell(kind, **fields)

    def _run(self) -> None:
        due, jitter = 0.0, random.Random()  # A fixed period could always sample the same part of a step.
        while not (self._is_exiting.wait(self._pause() * jitter.uniform(0.5, 1.5)) or self._client.is_over):
            now, engines = time.monotonic(), {group: e for group, e in self._engines.items() if e.failure is None}
            with self._surviving_errors():
                self._sampler.sample(list(engines.values()), now)
            if now >= due:
                due = now + HEARTBEAT_SECONDS
                self._send_heartbeat(engines, now)

    def _pause(self) -> float:
        """Each sample takes a little from the script, and only engines and GPUs need them between heartbeats."""
        return _SAMPLE_SECONDS if self._engines or timer.has_gpu_work or not self._is_only_watched else _SPARSE_SECONDS

    def _send_heartbeat(self, engines: dict[str, Engine], now: float) -> None:
        self._status = self._status.without_waits()  # If sampling fails, old waits must not look like a stall.
        with self._surviving_errors():
            self._status = self._observe(engines, now)
        with self._surviving_errors():
            self._check_gpus(now)
        self._exit_after_stall(now)
        if self._is_acknowledged:  # Unacknowledged heartbeats would fill a suspended coordinator's buffers.
            self._is_acknowledged = False
            self._tell("heartbeat", status=self._completed(self._status))

    def _completed(self, status: Status) -> Status:
        """Add what is read only for a status that is sent."""
        step_times, used = take_step_times(), sorted(progress.used_settings)
        return status._replace(step_times=step_times, round_trip=self._client.round_trip(), used_settings=used)

    def _send_snapshot(self) -> None:
        with self._surviving_errors():
            self._tell("snapshot", snapshot=take_snapshot(self._engines))

    @contextlib.contextmanager
    def _surviving_errors(self) -> Iterator[None]:
        """Without its heartbeats a sound rank would count as lost, so the thread logs the first error and goes on."""
        try:
            yield
        except Exception:
            if not self._has_logged_error:
                _log.exception("The watchdog could not sample this rank, and goes on. Please report this error.")
            self._has_logged_error = True

    def _observe(self, engines: dict[str, Engine], now: float) -> Status:
        status = self._sampler.status(engines, now)
        if (own_wait := self._own_wait) is None:
            return status
        key, what, since = own_wait
        return status._replace(waits=[Wait("", key, STRICT, what, status.where, now - since)])


@functools.cache
def watchdog_of(client: Client) -> Watchdog:
    return Watchdog(client)
