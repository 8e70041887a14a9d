"""The supervisor of an elastic job: which failures it survives, how long it waits for hosts, and when it is over."""

from __future__ import annotations

import contextlib
import re
import time

from horovod._control.coordinator import Coordinator
from horovod._control.health import Dismissed, Event, Fault, Formed, LeftEarly, Shortage, StateLost, Stuck
from horovod.runner._agent import AgentMessage, AgentReady, Interrupt, PreflightResult
from horovod.runner._driver.elastic.host_pool import HostPool
from horovod.runner._driver.elastic.options import ElasticOptions
from horovod.runner._driver.elastic.scaler import WorkerScaler
from horovod.runner._driver.job import Job, JobResult
from horovod.runner._driver.shutdown import describe_fault
from horovod.runner._driver.supervisor import Supervisor
from horovod.runner._hosts import AgentConnection, AgentGone
from horovod.runner._output import Console
from horovod.runner._record import as_event

# These errors are no single worker's fault, so dropping a worker would not help.
_SHARED_BUGS = ("MismatchError", "DeadlockError")
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")
_SET_UP_SECONDS = 600.0  # How long workers that were started in time may take to join, unless --start-timeout is given.


class ElasticSupervisor(Supervisor):
    def __init__(self, job: Job, console: Console, coordinator: Coordinator, options: ElasticOptions) -> None:
        super().__init__(job, console, coordinator)
        self._options = options
        self._pool = HostPool(job, options, self._credentials, self._registry, self._loop, self._log, self._review)
        self._scaler = WorkerScaler(job, options, self._pool, self._registry, self._loop, coordinator)
        self._has_formed = False
        self._is_finishing = False  # a member has reached the end of its program
        self._losses: dict[int, Fault] = {}  # The failures since the last generation formed, oldest first.
        self._bugs: set[tuple[str, str]] = set()
        self._short_since: float | None = None
        coordinator.make_elastic(options.min_workers)

    def is_lost(self, worker: int) -> bool:
        return worker in self._losses

    def _replaces_workers(self) -> bool:
        return self._options.cooldown is not None

    def _begin(self, stack: contextlib.ExitStack) -> None:
        stack.callback(self._pool.close)
        self._pool.open()

    def _is_complete(self) -> bool:
        return self._is_finishing

    def _review(self) -> None:
        """Start and retire workers to match the current list of hosts."""
        if self._shutdown.has_begun:
            return
        if not self._is_finishing:
            for worker in self._scaler.retire_unlisted():
                self._log.warning(f"{self.name_of(worker)} is no longer listed, and leaves at its next commit")
            self._pool.release_unlisted()
            self._announce_started(self._scaler.start_workers())
        if not self._has_formed and not self._is_finishing and self._lacks_slots():
            self._begin_shortage()
        self._review_shortage()

    def _announce_started(self, workers: list[int]) -> None:
        if workers and not self.members:
            self.members, self._short_since = workers, None
        elif workers:
            self._log.warning(f"starting {', '.join(map(self.name_of, workers))}")
            if not self._has_formed:  # The first generation waits for these workers too.
                self.members += workers

    def _on_report(self, host: AgentConnection, report: AgentMessage | AgentGone) -> None:
        if self._options.arrivals and isinstance(report, Interrupt) and report.name in _STOP_SIGNALS:
            self._pool.let_go(host)  # Only a signal to the leader stops the whole job.
        else:
            super()._on_report(host, report)

    def _on_host_report(self, host: AgentConnection, report: AgentReady | PreflightResult) -> None:
        self._pool.handle_report(host, report)

    def _on_host_lost(self, host: AgentConnection, reason: str, workers: list[int]) -> None:
        self._pool.lose(host, reason)
        for worker in workers:
            self._on_failure(self._registry.fault_of(worker, "was lost with its host"))

    def _on_start_failure(self, worker: int, result: JobResult) -> None:
        self._scaler.active.discard(worker)
        if self._has_formed or len(self._scaler.staying) >= self._options.min_workers:
            self._log.warning(f"{result.message}\n{self._pool.blacklist(self._registry.records[worker].host.name)}")
        else:
            self._shutdown.fail(result)

    def _on_failure(self, fault: Fault) -> None:
        if fault.worker not in self._scaler.active or self._shutdown.has_begun:
            return
        self._scaler.drop(fault.worker, fault.how)
        self._losses[fault.worker] = fault
        if (bug := self._bug_in(fault)) and (reason := self._why_fatal(fault, bug)):
            self._shutdown.fail_because_of(fault.worker, f"the job ends on a bug, {reason}:")
            return
        text = f"a bug, not a lost host:\n{describe_fault(fault)}" if bug else fault.describe()
        self._log.warning(f"{text}; {self._pool.blacklist(fault.host)}", extra=as_event("failure"))
        self._check_final_failures()

    def _bug_in(self, fault: Fault) -> tuple[str, str] | None:
        """Return the type and location of an error in the user's code, or None if the failure is not one."""
        if error := fault.error:
            locations = re.findall(r'File ".*", line \d+', error.traceback)
            return None if error.is_consequence else (error.kind, locations[-1] if locations else "")
        # Before hvd.init(), as after a failed import, the exit code is the only evidence.
        has_refused = not self._has_formed and (self._registry.records[fault.worker].status or 0) > 0
        return (fault.how, "") if has_refused else None

    def _why_fatal(self, fault: Fault, bug: tuple[str, str]) -> str:
        is_repeated = bug in self._bugs
        self._bugs.add(bug)
        if bug[0] in _SHARED_BUGS:
            return "as the ranks disagree"
        if is_repeated:
            return "as it has come twice"
        if self._is_finishing:
            return "after training"
        if len(self._scaler.staying) < self._options.min_workers:
            return f"which leaves fewer workers than --min-np {self._options.min_workers}"
        return ""

    def _on_exit(self, worker: int, succeeded: bool) -> None:
        if succeeded and worker in self._scaler.active and worker in self.members:
            self._scaler.active.remove(worker)
            if not self._has_formed or self._coordinator.is_finishing():
                self._finish()
            else:
                self._on_early_exit(worker)
        elif succeeded:
            self._on_failure(
                self._registry.fault_of(worker, "exited before it joined the job; is hvd.elastic.run used?")
            )
        self._check_final_failures()
        self._review()

    def _finish(self) -> None:
        self._is_finishing = True
        if self._has_formed:  # From now on the survivors continue, however few they are.
            self._short_since = None
        for worker in self._scaler.active.difference(self.members):
            self._scaler.drop(worker, "came too late", grace=0)

    def _check_final_failures(self) -> None:
        """Once every member has exited, fail the job if its result is in doubt.

        That is so if rank 0 was lost, since it is the one that saves, or if any member raised an error of its own.
        """
        if self._is_finishing and self._scaler.active.isdisjoint(self.members):
            for worker, fault in self._losses.items():
                if worker == self.members[0] or (worker in self.members and self._bug_in(fault)):
                    self._shutdown.fail_because_of(worker, "training was over, but:")

    def _on_job_event(self, event: Event) -> None:
        if isinstance(event, Formed):
            self._on_formed(event)
        elif isinstance(event, Dismissed):
            self._scaler.stop_after_grace(event.worker)
        elif isinstance(event, LeftEarly):
            self._on_early_exit(event.worker)
        elif isinstance(event, Shortage):
            self._begin_shortage()
            self._review_shortage()
        elif isinstance(event, StateLost):
            # The coordinator may report this before the agents have reported any exit.
            first = next((worker for worker in self._losses if worker in self.members), self.members[0])
            text = "every worker that held the training state is gone; start again from a checkpoint. The first to go:"
            self._shutdown.fail_because_of(first, text)
        elif isinstance(event, Stuck) and event.is_deadlock:
            self._journal.note("stall", event.text)
            self._shutdown.fail(JobResult(1, event.text))
        elif isinstance(event, Stuck):
            self._log.warning(event.text, extra=as_event("stall"))
            for worker in self._scaler.active.intersection(event.late):
                self._kill_unresponsive(worker, "was killed for being late past the stall limit")

    def _on_early_exit(self, worker: int) -> None:
        """The others may ask to train on before or after the exit is known, so this can be called twice."""
        if worker in self._losses:
            return
        self._is_finishing = False
        fault = self._losses[worker] = self._registry.fault_of(worker, "exited with code 0 in the middle of training")
        self._log.warning(f"{fault.describe()}; {self._pool.blacklist(fault.host)}", extra=as_event("failure"))

    def _on_formed(self, event: Formed) -> None:
        if (limit := self._options.reset_limit) is not None and event.number > limit:
            self._end_after_losses(f"the job needs reset {event.number}, which is past --reset-limit {limit}")
            return
        self.members, self._has_formed, self._short_since = event.workers, True, None
        self._losses = {worker: fault for worker, fault in self._losses.items() if worker in event.workers}
        for rank, worker in enumerate(event.workers):
            self._registry.records[worker].rank = rank
        self._console.assign_ranks(event.workers)
        if event.number:
            text = f"reset {event.number}: training goes on at size {len(event.workers)}"
            self._log.warning(text, extra=as_event("reset"))

    def _lacks_slots(self) -> bool:
        is_list_short = not self.members and sum(self._pool.listed.values()) < self._job.size
        return is_list_short or len(self._scaler.staying) + len(self._scaler.free_slots()) < self._options.min_workers

    def _cannot_recover(self) -> bool:
        is_final = bool(self._options.hosts) and not self._options.cooldown
        return self._is_finishing or (is_final and self._lacks_slots())

    def _begin_shortage(self) -> None:
        if self._short_since is None:
            self._short_since, timeout = time.monotonic(), self._options.timeout
            for seconds in (timeout, timeout + (self._job.start_timeout or _SET_UP_SECONDS)):
                self._loop.call_later(seconds + 1e-3, self._review)
            if not self._cannot_recover():
                self._log.warning(f"waiting up to {timeout:g} s for more workers: {self._describe_shortage()}")

    def _review_shortage(self) -> None:
        if self._short_since is None:
            return
        overdue = time.monotonic() - self._short_since - self._options.timeout
        if self._cannot_recover():
            text = f"too few workers, and no more can come: {self._describe_shortage()}"
        elif overdue >= (0 if self._lacks_slots() else self._job.start_timeout or _SET_UP_SECONDS):
            text = f"too few workers after the --elastic-timeout of {self._options.timeout:g} s: "
            text += self._describe_shortage()
        else:
            return
        self._end_after_losses(text)

    def _describe_shortage(self) -> str:
        listed, blacklisted = self._pool.listed, self._pool.blacklisted()
        hosts = ", ".join(f"{name}:{count}{' (blacklisted)' * (name in blacklisted)}" for name, count in listed.items())
        supply = f"the hosts are {hosts}" if hosts else "no host is listed"
        if not self.members:
            return f"-np is {self._job.size} and --min-np {self._options.min_workers}, and {supply}"
        return f"--min-np is {self._options.min_workers}, and {supply}"

    def _end_after_losses(self, text: str) -> None:
        """Fail the job, and name the first failure that it did not recover from, if there was one."""
        self._shutdown.fail(JobResult(1, text, next(iter(self._losses), None)), grace=0)
