"""The spares of one host: which to start and when, and which becomes a worker. See [Note: Spares]."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence

from horovod import _spare
from horovod._control import EventLoop, Timer, usable_cores
from horovod.runner._agent import spare_costs
from horovod.runner._agent.protocol import KeepSpares, Start
from horovod.runner._agent.spare import Spare
from horovod.runner._agent.spare_command import why_no_spare

_ALL_STATEMENTS = 1_000_000
_REVIEW_SECONDS = 0.05
_BYTES_FOR_EACH = 1 << 30  # A spare starts only if this much is free for it, and as much again for the job.
_CORES_FOR_EACH = 8  # for each spare that imports at the job's own priority


class SparePool:
    def __init__(
        self,
        loop: EventLoop,
        adopt: Callable[[Start, Spare], None],
        start_cold: Callable[[Start], None],
        tell: Callable[[str], None],
    ) -> None:
        """After `call` has returned True, exactly one of `adopt` and `start_cold` follows."""
        self._loop, self._adopt, self._start_cold, self._tell = loop, adopt, start_cold, tell
        self._spares: list[Spare] = []
        self._queued: list[Start] = []
        self._most_statements = _ALL_STATEMENTS
        self._review: Timer | None = None

    @property
    def groups(self) -> set[int]:
        return {spare.pid for spare in self._spares}

    def keep(self, order: KeepSpares, running: Sequence[Start]) -> None:
        """Start the spares that are missing, on the model of the running workers."""
        models = list(running) if order.for_restart else []
        if order.for_newcomer and all(model.takes_input for model in models):
            models += [model._replace(takes_input=False) for model in running[:1]]
        unneeded, self._queued = self._waiting(), []
        for model in models:
            if spare := _best_for(model, unneeded):
                unneeded.remove(spare)
            else:
                self._queued.append(model)
        # The spare of a lost worker stays for its replacement, unless a new one takes its place.
        for spare in unneeded[: len(self._queued) if order.for_newcomer else None]:
            self._remove(spare)
        self._start_queued()

    def call(self, request: Start) -> bool:
        """Ask a spare to become this worker, and return whether there was one to ask."""
        if (spare := _best_for(request, self._waiting())) is None:
            return False
        spare.call(request)
        try:
            spare_costs.restore(spare.pid)
        except OSError as error:
            self._give_up(spare, f"it cannot get its priority back ({error.strerror})")
        self._review_soon()
        return True

    def stop_waiting_for(self, worker: int) -> None:
        """Start this worker cold if its spare has not answered yet, so that there is a process to signal."""
        for spare in list(self._spares):
            if spare.request and spare.request.worker == worker:
                self._give_up(spare, "a signal came first")

    def reaped(self, pids: Collection[int]) -> None:
        for spare in [spare for spare in self._spares if spare.pid in pids]:
            spare.channel.setblocking(False)
            while spare in self._spares:  # Its last words may give the reason.
                self._read(spare, has_ended=True)

    def end_attempt(self) -> None:
        """Forget the workers that were asked for, and keep the spares that are waiting."""
        self._queued = []
        for spare in [spare for spare in self._spares if spare.request]:
            self._remove(spare)

    def close(self) -> None:
        for spare in list(self._spares):
            self._remove(spare)

    def _waiting(self) -> list[Spare]:
        return [spare for spare in self._spares if spare.request is None]

    def _start_queued(self) -> None:
        importing = sum(not spare.is_ready for spare in self._spares)
        count = len(self._queued)
        if count and not spare_costs.can_regain_priority():
            count = min(count, max(1, usable_cores() // _CORES_FOR_EACH) - importing)
        if count <= 0 or not self._most_statements:
            return
        is_short = spare_costs.free_memory() < (importing + len(self._queued) + 1) * _BYTES_FOR_EACH
        reason = "too little memory is free" if is_short else why_no_spare(self._queued[0])
        try:
            for _ in range(0 if reason else count):
                self._spares.append(spare := Spare(self._queued.pop(0), self._most_statements))
                self._loop.add_reader(spare.channel, functools.partial(self._read, spare))
        except OSError as error:
            reason = str(error)
        if reason:
            self._queued = []
            self._tell(f"no spares, because {reason}")
        self._review_soon()

    def _read(self, spare: Spare, has_ended: bool = False) -> None:
        for kind, text in spare.read_reports() if spare in self._spares else ():
            if kind == _spare.STATEMENT:
                spare.statements += 1
                if spare.statements == 1 and spare.request is None:
                    spare_costs.give_way(spare.pid)
            elif kind == _spare.READY:
                spare.is_ready = True
                with contextlib.suppress(OSError):  # It is tried again when the spare is called.
                    spare_costs.restore_session(spare.pid)
                self._tell(
                    f"a spare is ready, as process {spare.pid} with {spare_costs.own_memory_of(spare.pid) >> 20} MiB"
                )
                self._start_queued()
            elif kind == _spare.REFUSED:
                self._give_up(spare, text)
            elif kind == _spare.ACCEPTED and spare.request and not has_ended:
                self._forget(spare)
                self._tell(f"worker {spare.request.worker} starts from a spare")
                spare.release()
                self._adopt(spare.request, spare)

    def _give_up(self, spare: Spare, reason: str) -> None:
        self._remove(spare)
        if spare.request:
            self._tell(f"worker {spare.request.worker} starts without its spare, because {reason}")
            self._start_cold(spare.request)
            return
        self._tell(f"a spare was dropped, because {reason}")
        if not spare.is_ready and spare.statements > 1 and reason not in (_spare.ENDED, _spare.NO_LIBRARY):
            # The imports before the one that failed are still worth doing.
            self._most_statements = min(self._most_statements, spare.statements - 1)
            self._queued.append(spare.model)
        self._start_queued()

    def _forget(self, spare: Spare) -> None:
        self._spares.remove(spare)
        self._loop.remove_reader(spare.channel)

    def _remove(self, spare: Spare) -> None:
        self._forget(spare)
        spare.kill()

    def _review_soon(self) -> None:
        if self._review is None and any(spare.request or not spare.is_ready for spare in self._spares):
            self._review = self._loop.call_later(_REVIEW_SECONDS, self._review_busy_spares)

    def _review_busy_spares(self) -> None:
        """Compiled code opens a GPU unseen by the spare's Python, so the agent looks for that while it imports."""
        self._review = None
        for spare in list(self._spares):
            if not spare.is_ready and (device := _spare.open_gpu_of(spare.pid)):
                self._give_up(spare, f"an import opens {device}")
            elif spare.request and spare.has_stalled():
                self._give_up(spare, "it has stalled")
        self._review_soon()


def _best_for(request: Start, spares: Sequence[Spare]) -> Spare | None:
    """Return the spare whose variables differ least, since its imports may have read its rank."""
    changes = {spare: found for spare in spares if (found := spare.changes_for(request)) is not None}
    return min(changes, key=lambda spare: len(changes[spare]), default=None)
