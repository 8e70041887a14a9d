"""The supervisor of an elastic job: which failures it survives, how long it waits for hosts, and when it is over."""

from __future__ import annotations

import contextlib
import re
import time

from horovod._control.coordinator import Coordinator
from horovod._control.health import Dismissed, Event, Fault, Formed, Shortage, StateLost, Stuck
from horovod.runner._console import Console
from horovod.runner._elastic.pool import Pool
from horovod.runner._elastic.staffing import Staffing
from horovod.runner._elastic.terms import Terms
from horovod.runner._ending import describe
from horovod.runner._host import Host
from horovod.runner._job import Job, Verdict
from horovod.runner._protocol import Checked, Ready
from horovod.runner._supervisor import Supervisor

_SHARED_BUGS = ("MismatchError", "DeadlockError")  # no one worker's fault, so dropping one cures nothing
_SET_UP_SECONDS = 600.0  # for workers that were started in time, unless --start-timeout says otherwise


class ElasticSupervisor(Supervisor):
    def __init__(self, job: Job, console: Console, coordinator: Coordinator, terms: Terms) -> None:
        super().__init__(job, console, coordinator)
        self._terms, self._say = terms, console.say
        self._pool = Pool(job, terms, self._credentials, self._crew, self._loop, console.say, self._review)
        self._staffing = Staffing(job, terms, self._pool, self._crew, self._loop, coordinator)
        self._has_formed = False
        self._is_finishing = False  # a member has reached the end of its program
        self._losses: dict[int, Fault] = {}  # since the last generation formed, in order
        self._bugs: set[tuple[str, str]] = set()
        self._short_since: float | None = None
        coordinator.make_elastic(terms.least)

    def is_lost(self, worker: int) -> bool:
        return worker in self._losses

    def _begin(self, stack: contextlib.ExitStack) -> None:
        stack.callback(self._pool.close)
        self._pool.open()

    def _is_complete(self) -> bool:
        return self._is_finishing

    def _review(self) -> None:
        """Bring the workers into line with the hosts."""
        if self._ending.has_begun:
            return
        if not self._is_finishing:
            for worker in self._staffing.retire_unlisted():
                self._say(f"{self.name_of(worker)} is no longer listed, and leaves at its next commit")
            self._pool.release_unlisted()
            self._welcome(self._staffing.fill())
        if not self._has_formed and not self._is_finishing and self._lacks_slots():
            self._begin_shortage()
        self._review_shortage()

    def _welcome(self, workers: list[int]) -> None:
        if workers and not self.members:
            self.members, self._short_since = workers, None
        elif workers:
            self._say(f"starting {', '.join(map(self.name_of, workers))}")
            if not self._has_formed:  # the first generation waits for them too
                self.members += workers

    def _on_host_news(self, host: Host, news: Ready | Checked) -> None:
        self._pool.hear(host, news)

    def _on_host_lost(self, host: Host, reason: str, workers: list[int]) -> None:
        self._pool.lose(host, reason)
        for worker in workers:
            self._on_failure(self._crew.fault_of(worker, "was lost with its host"))

    def _on_start_failure(self, worker: int, verdict: Verdict) -> None:
        self._staffing.active.discard(worker)
        if self._has_formed or len(self._staffing.staying) >= self._terms.least:
            self._say(f"{verdict.message}\n{self._pool.bar(self._crew.records[worker].host.name)}")
        else:
            self._ending.fail(verdict)

    def _on_failure(self, fault: Fault) -> None:
        if fault.worker not in self._staffing.active or self._ending.has_begun:
            return
        self._staffing.drop(fault.worker, fault.how)
        self._losses[fault.worker] = fault
        if (bug := self._bug_in(fault)) and (reason := self._why_fatal(fault, bug)):
            self._ending.fail_through(fault.worker, f"the job ends on a bug, {reason}:")
            return
        kind = "a bug, not a lost host:\n" if bug else ""
        self._say(f"{kind}{describe(fault) if bug else fault.describe()}; {self._pool.bar(fault.host)}")
        self._judge_finish()

    def _bug_in(self, fault: Fault) -> tuple[str, str] | None:
        """The kind and place of an error of the user's."""
        if error := fault.error:
            places = re.findall(r'File ".*", line \d+', error.traceback)
            return None if error.is_consequence else (error.kind, places[-1] if places else "")
        # Before hvd.init(), as after a failed import, there is only the exit code to go by.
        has_refused = not self._has_formed and (self._crew.records[fault.worker].status or 0) > 0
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
        if len(self._staffing.staying) < self._terms.least:
            return f"which leaves fewer workers than --min-np {self._terms.least}"
        return ""

    def _on_exit(self, worker: int, succeeded: bool) -> None:
        if succeeded and worker in self._staffing.active and worker in self.members:
            self._staffing.active.remove(worker)
            self._finish()
        elif succeeded:
            self._on_failure(self._crew.fault_of(worker, "exited before it joined the job; is hvd.elastic.run used?"))
        self._judge_finish()
        self._review()

    def _finish(self) -> None:
        self._is_finishing = True
        if self._has_formed:  # the survivors now go on, however few
            self._short_since = None
        for worker in self._staffing.active.difference(self.members):
            self._staffing.drop(worker, "came too late", grace=0)

    def _judge_finish(self) -> None:
        """When the last member has gone. Rank 0 is the one that saves, and an error may have spoilt the result."""
        if self._is_finishing and self._staffing.active.isdisjoint(self.members):
            for worker, fault in self._losses.items():
                if worker == self.members[0] or (worker in self.members and self._bug_in(fault)):
                    self._ending.fail_through(worker, "training was over, but:")

    def _on_job_news(self, event: Event) -> None:
        if isinstance(event, Formed):
            self._on_formed(event)
        elif isinstance(event, Dismissed):
            self._staffing.see_off(event.worker)
        elif isinstance(event, Shortage):
            self._begin_shortage()
            self._review_shortage()
        elif isinstance(event, StateLost):
            # The coordinator may know before the agents have reported.
            first = next((worker for worker in self._losses if worker in self.members), self.members[0])
            text = "every worker that held the training state is gone; start again from a checkpoint. The first to go:"
            self._ending.fail_through(first, text)
        elif isinstance(event, Stuck) and event.is_deadlock:
            self._ending.fail(Verdict(1, event.text))
        elif isinstance(event, Stuck):
            self._say(event.text)
            for worker in self._staffing.active.intersection(event.late):
                self._give_up(worker, "was killed for being late past the stall limit")

    def _on_formed(self, event: Formed) -> None:
        if (limit := self._terms.reset_limit) is not None and event.number > limit:
            text = f"the job needs reset {event.number}, which is past --reset-limit {limit}"
            self._end_after_losses(text)
            return
        self.members, self._has_formed, self._short_since = event.workers, True, None
        self._losses = {worker: fault for worker, fault in self._losses.items() if worker in event.workers}
        for rank, worker in enumerate(event.workers):
            self._crew.records[worker].rank = rank
        if event.number:
            self._say(f"reset {event.number}: training goes on at size {len(event.workers)}")

    def _prospects(self) -> int:
        return len(self._staffing.staying) + len(self._staffing.vacancies())

    def _lacks_slots(self) -> bool:
        is_list_short = not self.members and sum(self._pool.listed.values()) < self._job.size
        return is_list_short or self._prospects() < self._terms.least

    def _is_hopeless(self) -> bool:
        is_final = bool(self._terms.hosts) and not self._terms.cooldown
        return self._is_finishing or (is_final and self._lacks_slots())

    def _begin_shortage(self) -> None:
        if self._short_since is None:
            self._short_since, timeout = time.monotonic(), self._terms.timeout
            for seconds in (timeout, timeout + (self._job.start_timeout or _SET_UP_SECONDS)):
                self._loop.after(seconds + 1e-3, self._review)
            if not self._is_hopeless():
                self._say(f"waiting up to {timeout:g} s for more workers: {self._describe_shortage()}")

    def _review_shortage(self) -> None:
        if self._short_since is None:
            return
        overdue = time.monotonic() - self._short_since - self._terms.timeout
        if self._is_hopeless():
            text = f"too few workers, and no more can come: {self._describe_shortage()}"
        elif overdue >= (0 if self._lacks_slots() else self._job.start_timeout or _SET_UP_SECONDS):
            text = f"too few workers after the --elastic-timeout of {self._terms.timeout:g} s: "
            text += self._describe_shortage()
        else:
            return
        self._end_after_losses(text)

    def _describe_shortage(self) -> str:
        listed, barred = self._pool.listed, self._pool.barred()
        hosts = ", ".join(f"{name}:{count}{' (blacklisted)' * (name in barred)}" for name, count in listed.items())
        supply = f"the hosts are {hosts}" if hosts else "no host is listed"
        if not self.members:
            return f"-np is {self._job.size} and --min-np {self._terms.least}, and {supply}"
        return f"--min-np is {self._terms.least}, and {supply}"

    def _end_after_losses(self, text: str) -> None:
        """The last word is the first loss that the job did not get over, if there was one."""
        self._ending.fail(Verdict(1, text, next(iter(self._losses), None)), grace=0)
