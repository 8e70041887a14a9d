"""horovodrun --coordinator: one host leads the job, and each of the others relays between the leader and an agent."""

from __future__ import annotations

import contextlib
import errno
import json
import queue
import signal
import threading
import time

from horovod._control import rpc
from horovod._control.coordinator import Coordinator
from horovod._control.rpc import every_address, is_loopback
from horovod.runner import _network
from horovod.runner._console import Console
from horovod.runner._fixed_job import FixedSupervisor
from horovod.runner._host import start_local_agent
from horovod.runner._job import Job, Verdict
from horovod.runner._meeting import PATIENCE_SECONDS, Door, LinkLine, Meeting
from horovod.runner._protocol import SILENCE_SECONDS, Check, Decoder, Interrupt, Message, Start, Stop, encode
from horovod.runner._signals import stop_signals_sent_to

_RETRY_SECONDS = 0.25
_CONNECT_SECONDS = 3.0
_REMINDER_SECONDS = 30.0


def take_part(job: Job, meeting: Meeting, console: Console) -> Verdict:
    """Lead or follow. Hosts start in any order, and the leader's name may begin to resolve only later."""
    where, start, reminders = f"the coordinator at {meeting.host}:{meeting.port}", time.monotonic(), 0
    while True:
        try:
            coordinator = _take_the_lead(meeting)
        except OSError as error:
            return Verdict(1, f"cannot listen as {where}: {error.strerror}; choose another port")
        if coordinator:
            with contextlib.closing(coordinator):
                return FixedSupervisor(job, console, coordinator, Door(meeting, coordinator)).run()
        try:
            link, answer, early = knock(meeting.host, meeting.port, meeting.secret, meeting.introduction())
            break
        except PermissionError as error:
            return Verdict(1, f"cannot join {where}: {error}; give every host the same secret, and each job its port")
        except (OSError, UnicodeError) as error:
            waited = time.monotonic() - start
            if waited > (job.start_timeout or PATIENCE_SECONDS):
                fix = "check the address, and that the host which has it runs this command, with --host-rank 0"
                return Verdict(1, f"could not reach {where} in {waited:.0f} s ({error}); {fix}")
            if waited >= reminders * _REMINDER_SECONDS:
                reminders += 1
                console.say(f"waiting for {where} ({error})")
        time.sleep(_RETRY_SECONDS)
    with contextlib.closing(link):
        if "refusal" in answer:
            return Verdict(1, f"{where} refused this host: {answer['refusal']}")
        console.say(f"joined {where}, which prints the job's output")
        job = job._replace(variables={})  # the leader's flags hold for all
        return Relay(job, answer["job"], meeting.secret, LinkLine(link), where).run(early)


def _take_the_lead(meeting: Meeting) -> Coordinator | None:
    if meeting.host_rank or (meeting.host_rank is None and not _network.is_this_host(meeting.host)):
        return None
    if is_loopback(meeting.host):
        address = meeting.host.replace("localhost", _network.LOOPBACK)
    else:
        address = every_address() if meeting.num_hosts > 1 else _network.LOOPBACK
    try:
        return Coordinator(meeting.secret, address, meeting.port)
    except OSError as error:
        if error.errno == errno.EADDRINUSE and meeting.host_rank is None and meeting.num_hosts > 1:
            return None  # another launcher on this machine was first
        raise


def knock(host: str, port: int, secret: str, introduction: rpc.Message) -> tuple[rpc.Link, rpc.Message, bytes]:
    """Return the link, the leader's answer, and any orders that came with it."""
    link = rpc.connect(host, port, secret, _CONNECT_SECONDS)
    try:
        link.send({"type": "visit", "purpose": "join", **introduction})
        answer, *orders = _network.wait_for_frames(link, SILENCE_SECONDS)
    except BaseException:
        link.close()
        raise
    return link, json.loads(answer), b"".join(orders)


def localize(order: Message, job: Job, secret: str) -> Message:
    """Have workers run this host's own command, in its own directory, with the secret that it holds."""
    if isinstance(order, Start):
        environment = job.variables | order.environment | {"ROUNDEL_SECRET": secret}
        return order._replace(command=job.command, directory=job.directory, environment=environment)
    return order._replace(paths=[], secret=secret) if isinstance(order, Check) else order


class Relay:
    """Passes the leader's orders to an agent on this host, and its reports back."""

    def __init__(self, job: Job, job_id: str, secret: str, leader: LinkLine, where: str) -> None:
        self._job, self._secret, self._leader, self._where = job, secret, leader, where
        self._agent = start_local_agent(job_id, site=True)
        self._signals: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._agent_end = ""

    def run(self, early_orders: bytes) -> Verdict:
        reporter = threading.Thread(target=self._pass_reports, name="roundel-relay", daemon=True)
        reporter.start()
        with stop_signals_sent_to(self._signals.put):
            verdict = self._pass_orders(early_orders)
            with contextlib.suppress(OSError):
                self._agent.write(encode(Stop()))
            reporter.join()
        self._agent.close()
        return verdict

    def _pass_orders(self, data: bytes) -> Verdict:
        decoder = Decoder()
        try:
            while True:
                for order in decoder.feed(data):
                    if isinstance(order, Stop):
                        return Verdict(order.exit_code, order.message)
                    self._agent.write(encode(localize(order, self._job, self._secret)))
                data = self._leader.read(SILENCE_SECONDS)
        except OSError as error:
            message = (
                f"lost this host's agent: {self._agent_end}" if self._agent_end else f"lost {self._where}: {error}"
            )
            self._leader.cut()
            return Verdict(1, message)

    def _pass_reports(self) -> None:
        decoder = Decoder()
        while True:
            try:
                reports = decoder.feed(self._agent.read(_RETRY_SECONDS))
            except TimeoutError:
                reports = []
            except OSError as error:
                self._agent_end = str(error)
                self._leader.cut()
                return
            while not self._signals.empty():
                reports.append(Interrupt(signal.Signals(self._signals.get()).name))
            with contextlib.suppress(OSError):  # keep reading, so that the agent can finish
                self._leader.write(b"".join(map(encode, reports)))
