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
import threading
import time
from collections.abc import Iterator, Sequence

from horovod._control import STRICT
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
    error_report,
)
from horovod._control.rpc import Client, Message, for_at_most
from horovod._core.diagnostics.link_probe import probe_links
from horovod._core.diagnostics.sampler import StatusSampler, unfinished_gpu_work, usage
from horovod._core.engine import Engine, Steps
from horovod._errors import DeadlockError, HorovodInternalError, StallError

_log = logging.getLogger(__name__)
_SAMPLE_SECONDS = 0.05
_GPU_GRACE_SECONDS = 10.0
_ERRORS = {LOST: HorovodInternalError, DEADLOCK: DeadlockError, STALL: StallError}


class Watchdog:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._sampler = StatusSampler()
        self._lock = threading.Lock()
        self._key = ""
        self._is_elastic = False
        self._engines: dict[str, Engine] = {}
        self._aborts: list[tuple[BaseException, int | None]] = []
        self._status = Status()
        self._is_acknowledged = True
        self._own_wait: tuple[str, str, float] | None = None  # the key, name and start of a wait outside any engine
        self._gpu_stuck_since: float | None = None
        self.outdated_generation = -1  # the latest generation whose hosts are known to have changed
        client.handlers |= dict.fromkeys(("heard", "change", "abort", "release"), self._on_command)
        client.handlers["check_links"] = self._check_links
        client.on_loss = self._on_coordinator_loss
        error_report.address_to(client)
        threading.Thread(target=self._run, name="roundel-watchdog", daemon=True).start()

    def enter(self, key: str, workers: Sequence[int], host: str, limits: StallLimits, is_elastic: bool) -> None:
        with self._lock:
            self._key, self._engines, self._aborts, self._is_elastic = key, {}, [], is_elastic
        self._tell("enter", key=key, workers=list(workers), host=host, limits=limits)

    def leave(self, how: str) -> None:
        self._tell("leave", how=how, status=self._status.without_waits()._replace(steps=Steps.taken, usage=usage()))

    def watch(self, name: str, engine: Engine) -> None:
        """`name` comes from name_group()."""
        engine.explain_loss = self._ask_cause
        with self._lock:
            self._engines = self._engines | {name: engine}
        if error := self._abort_for(engine.ranks):
            engine.fail(error)

    def unwatch(self, engine: Engine) -> None:
        with self._lock:
            self._engines = {name: each for name, each in self._engines.items() if each is not engine}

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
        arguments = self._client, command["key"], command["workers"]
        threading.Thread(target=probe_links, args=arguments, name="roundel-link-probe", daemon=True).start()

    def _abort_for(self, ranks: Sequence[int]) -> BaseException | None:
        return next((error for error, rank in self._aborts if rank is None or rank in ranks), None)

    def _abort(self, error: BaseException, rank: int | None) -> None:
        self._aborts.append((error, rank))
        for engine in self._engines.values():
            if rank is None or rank in engine.ranks:
                engine.fail(error)
        # The training thread may be waiting for kernels that wait for the lost rank. Aborting them lets it go on with a
        # partial sum. That is safe only in an elastic job, where the failed engines make the next commit() raise.
        for engine in self._engines.values() if self._is_elastic else ():
            engine.communicator.devices.abort()

    def abort_if_broken(self) -> None:
        """Before a reset that follows a failure, abort this rank's kernels, and peers that may not have noticed it."""
        if failure := next((each.failure for each in self._engines.values() if each.failure), None):
            with self._lock:
                self._abort(failure, None)
            self._tell("broken", key=self._key, text=str(failure))

    def _check_gpus(self, now: float) -> None:
        engines = [each for each in self._engines.values() if each.communicator.devices.is_asynchronous]
        if self._is_elastic:
            failures = (each.communicator.devices.failure() for each in engines if each.failure is None)
            if failure := next(filter(None, failures), None):
                with self._lock:
                    self._abort(HorovodInternalError(failure), None)
            return
        stuck = [each for each in engines if each.failure and unfinished_gpu_work(each)]
        self._gpu_stuck_since = (self._gpu_stuck_since or now) if stuck else None
        if now - (self._gpu_stuck_since or now) > _GPU_GRACE_SECONDS:
            # No exception can reach a thread that waits inside CUDA, and not every launcher ends the other ranks.
            _log.error("The GPU waits in a collective that cannot finish, so this rank exits: %s", stuck[0].failure)
            os._exit(1)

    def _on_command(self, command: Message) -> None:
        with self._lock:
            if command["type"] == "heard":
                self._is_acknowledged = True
            elif command["type"] == "change":
                self.outdated_generation = command["generation"]
            elif command["type"] == "abort" and command["key"] == self._key:
                self._abort(_ERRORS[command["reason"]](command["text"]), command["rank"])
            elif command["type"] == "release" and command["key"] == self._key and command["group"] in self._engines:
                self._engines[command["group"]].declare_blocked_elsewhere()

    def _on_coordinator_loss(self, text: str) -> None:
        with self._lock:
            self._abort(HorovodInternalError(text), None)

    def _ask_cause(self) -> str | None:
        """Ask the coordinator which rank failed first. A transport sees only that a peer left, perhaps because of
        another.
        """
        with contextlib.suppress(OSError):
            return self._client.ask("cause", for_at_most(2))
        return None

    def _tell(self, kind: str, **fields: object) -> None:
        with contextlib.suppress(OSError):  # The client's own thread reports a lost coordinator.
            self._client.tell(kind, **fields)

    def _run(self) -> None:
        due, jitter = 0.0, random.Random()  # A fixed period could always sample the same part of a step.
        while not self._client.is_over:
            time.sleep(_SAMPLE_SECONDS * jitter.uniform(0.5, 1.5))
            now, engines = time.monotonic(), {group: e for group, e in self._engines.items() if e.failure is None}
            self._sampler.sample(list(engines.values()), now)
            if now >= due:
                due, self._status = now + HEARTBEAT_SECONDS, self._observe(engines, now)
                self._check_gpus(now)
                if self._is_acknowledged:  # Unacknowledged heartbeats would fill a suspended coordinator's buffers.
                    self._is_acknowledged = False
                    self._tell("heartbeat", status=self._status)

    def _observe(self, engines: dict[str, Engine], now: float) -> Status:
        status = self._sampler.status(engines, now)
        if (own_wait := self._own_wait) is None:
            return status
        key, what, since = own_wait
        return status._replace(waits=[Wait("", key, STRICT, what, status.where, now - since)])


@functools.cache
def watchdog_of(client: Client) -> Watchdog:
    return Watchdog(client)
