"""horovodrun --coordinator. One host leads the job, and each other host relays between the leader and its agent."""

from __future__ import annotations

import contextlib
import errno
import json
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

from horovod import _variables
from horovod._control import rpc
from horovod._control.coordinator import Coordinator
from horovod._control.rpc import LOOPBACK, every_address, is_loopback, is_this_host
from horovod.runner._agent import (
    SILENCE_SECONDS,
    WARNING_SIGNALS,
    AgentMessage,
    Interrupt,
    MessageDecoder,
    PreflightRequest,
    StandingBy,
    Start,
    Stop,
    encode_message,
)
from horovod.runner._driver.fixed import FixedSupervisor
from horovod.runner._driver.job import Job, JobResult
from horovod.runner._driver.signals import signals_sent_to
from horovod.runner._hosts import (
    JOIN_TIMEOUT_SECONDS,
    ArrivingHosts,
    JoinedHosts,
    JoinOptions,
    LinkStream,
    own_agent,
)
from horovod.runner._output import Console

_RETRY_SECONDS = 0.25
_CONNECT_SECONDS = 3.0
_REMINDER_SECONDS = 30.0


def join_job(job: Job, options: JoinOptions, console: Console, before_leading: Callable[[], None]) -> JobResult:
    """Lead the job or join its leader. This retries, since hosts start in any order and names may resolve late."""
    where, start, reminders = f"the coordinator at {options.host}:{options.port}", time.monotonic(), 0
    while True:
        try:
            coordinator = _try_to_lead(options)
        except OSError as error:
            return JobResult(1, f"cannot listen as {where}: {error.strerror}; choose another port", is_final=True)
        if coordinator:
            with contextlib.closing(coordinator):
                before_leading()
                return _lead(job, options, console, coordinator)
        try:
            link, answer, early = connect_to_leader(options.host, options.port, options.secret, options.introduction())
            if job.is_restart and "refusal" in answer:  # The leader has not yet closed the job that failed.
                link.close()
                raise ConnectionError(answer["refusal"])
            break
        except PermissionError as error:
            fix = "give every host the same secret, and each job its port"
            return JobResult(1, f"cannot join {where}: {error}; {fix}", is_final=True)
        except (OSError, UnicodeError) as error:
            waited = time.monotonic() - start
            if waited > (job.start_timeout or JOIN_TIMEOUT_SECONDS):
                fix = "check the address, and that the host which has it runs this command, with --host-rank 0"
                return JobResult(1, f"could not reach {where} in {waited:.0f} s ({error}); {fix}", is_final=True)
            if waited >= reminders * _REMINDER_SECONDS:
                reminders += 1
                console.log.warning(f"waiting for {where} ({error})")
        time.sleep(_RETRY_SECONDS)
    with contextlib.closing(link):
        if "refusal" in answer:
            return JobResult(1, f"{where} refused this host: {answer['refusal']}", is_final=True)
        console.log.warning(f"joined {where}, which prints the job's output")
        job = job._replace(variables={})  # The leader's flags apply to every host.
        return Relay(job, answer["job"], options.secret, LinkStream(link), where).run(early)


def _lead(job: Job, options: JoinOptions, console: Console, coordinator: Coordinator) -> JobResult:
    if options.elastic is None:
        return FixedSupervisor(job, console, coordinator, JoinedHosts(options, coordinator, job.kept_agents)).run()
    from horovod.runner._driver.elastic import ElasticOptions, ElasticSupervisor

    elastic = ElasticOptions.from_options(options.elastic, sys.executable)
    elastic = elastic._replace(arrivals=ArrivingHosts(options, coordinator, job.kept_agents))
    return ElasticSupervisor(job, console, coordinator, elastic).run()


def _try_to_lead(options: JoinOptions) -> Coordinator | None:
    if options.host_rank or (options.host_rank is None and not is_this_host(options.host)):
        return None
    if is_loopback(options.host):
        address = options.host.replace("localhost", LOOPBACK)
    else:
        address = every_address() if options.num_hosts > 1 else LOOPBACK
    try:
        return Coordinator(options.secret, address, options.port)
    except OSError as error:
        if error.errno == errno.EADDRINUSE and options.host_rank is None and options.num_hosts > 1:
            return None  # Another launcher on this machine is already the leader.
        raise


def connect_to_leader(
    host: str, port: int, secret: str, introduction: rpc.Message
) -> tuple[rpc.Link, rpc.Message, bytes]:
    """Return the link, the leader's answer, and any requests that came with it."""
    link = rpc.open_handoff(host, port, secret, "join", introduction, _CONNECT_SECONDS)
    try:
        first, *requests = link.wait_for_frames(SILENCE_SECONDS)
        if (answer := json.loads(first)).get("type") == "goodbye":
            raise ConnectionError("its job has just ended")
    except BaseException:
        link.close()
        raise
    return link, answer, b"".join(requests)


def localize(request: AgentMessage, job: Job, secret: str) -> AgentMessage:
    """Rewrite a request to use this host's own command, directory and secret."""
    if isinstance(request, Start):
        environment = job.variables | request.environment | {_variables.SECRET: secret}
        return request._replace(command=job.command, directory=job.directory, environment=environment)
    return request._replace(paths=[], secret=secret) if isinstance(request, PreflightRequest) else request


class Relay:
    """Passes the leader's requests to an agent on this host, and its reports back."""

    def __init__(self, job: Job, job_id: str, secret: str, leader: LinkStream, where: str) -> None:
        self._job, self._secret, self._leader, self._where = job, secret, leader, where
        self._agent = own_agent(job_id, job.kept_agents, site=True)
        self._signals: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._agent_end = ""
        self._is_interrupted = self._stands_by = False

    def run(self, early_requests: bytes) -> JobResult:
        reporter = threading.Thread(target=self._forward_reports, name="roundel-relay", daemon=True)
        reporter.start()
        with signals_sent_to(self._on_signal):
            result = self._forward_requests(early_requests)
            kept = self._job.kept_agents if self._job.may_restart and result.exit_code and not result.is_final else None
            with contextlib.suppress(OSError):
                self._agent.write(encode_message(Stop(stands_by=kept is not None)))
            reporter.join()
        if kept and self._stands_by:
            kept.keep(socket.gethostname(), self._agent)
        else:
            self._agent.close()
        return result._replace(is_final=result.is_final or self._is_interrupted)

    def _on_signal(self, number: int) -> None:
        self._is_interrupted |= number not in WARNING_SIGNALS
        self._signals.put(number)

    def _forward_requests(self, data: bytes) -> JobResult:
        decoder = MessageDecoder()
        try:
            while True:
                for request in decoder.feed(data):
                    if isinstance(request, Stop):
                        return JobResult(request.exit_code, request.message, is_final=request.is_final)
                    self._agent.write(encode_message(localize(request, self._job, self._secret)))
                data = self._leader.read(SILENCE_SECONDS)
        except OSError as error:
            lost = f"this host's agent: {self._agent_end}" if self._agent_end else f"{self._where}: {error}"
            self._leader.interrupt()
            return JobResult(1, f"lost {lost}")

    def _forward_reports(self) -> None:
        decoder = MessageDecoder()
        while not self._stands_by:
            try:
                reports = decoder.feed(self._agent.read(_RETRY_SECONDS))
            except TimeoutError:
                reports = []
            except OSError as error:
                self._agent_end = str(error)
                self._leader.interrupt()
                return
            if reports and isinstance(reports[-1], StandingBy):  # The agent is this launcher's to keep.
                self._stands_by = True
                reports.pop()
            while not self._signals.empty():
                reports.append(Interrupt(signal.Signals(self._signals.get()).name))
            with contextlib.suppress(OSError):  # Keep reading even if the leader is gone, so that the agent can finish.
                self._leader.write(b"".join(map(encode_message, reports)))
