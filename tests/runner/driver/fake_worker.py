"""A worker that speaks to the coordinator as a real one does, but has no framework, and does what its test says.

Worker N runs the code in the file `doN`. Every worker returns once there is a file `finish`.
"""

import atexit
import contextlib
import json
import os
import signal  # noqa: F401 (for the test's code)
import sys
import threading
import time
import traceback
from pathlib import Path

from horovod._control.health import checkpoint_report, error_report
from horovod._control.health.status import HEARTBEAT_SECONDS, Snapshot, Status, Wait
from horovod._control.match_rules import STRICT
from horovod._control.placement import ELASTIC_WORKER, Credentials
from horovod._control.rpc.client import Client
from horovod._errors import HorovodInternalError


def publish(name, value):
    draft = Path(f"draft{os.getpid()}")
    draft.write_text(json.dumps(value))
    draft.rename(name)


class FakeWorker:
    def __init__(self):
        self.is_elastic = ELASTIC_WORKER in os.environ
        self.worker = int(os.environ.get(ELASTIC_WORKER) or os.environ["HOROVOD_RANK"])
        self.host, self.commands, self.waiting_since, self.has_state = os.environ["HOROVOD_HOSTNAME"], [], None, False
        publish(f"started{self.worker}", {"pid": os.getpid(), **os.environ})
        while os.path.exists(f"hold{self.worker}"):
            time.sleep(0.01)
        self.client = Client(Credentials.from_environment(os.environ), self.worker)
        self.client.handlers = dict.fromkeys(("change", "abort"), self.commands.append)
        self.client.handlers["snapshot"] = lambda _: self.send_snapshot()
        error_report.address_to(self.client, self.send_snapshot)
        checkpoint_report.address_to(self.client)
        atexit.register(self.client.tell, "leave", how="exited")
        threading.Thread(target=self.beat, daemon=True).start()

    def beat(self):
        while True:
            since = self.waiting_since
            seconds = time.monotonic() - since if since else 0.0
            waits = [Wait("", "loss", STRICT, "allreduce loss", "job.py:1", seconds)] if since else []
            asked = {"": ["loss"]} if since else {}
            self.client.tell("heartbeat", status=Status(7, 0.25, waits=waits, asked=asked, blocked_seconds=seconds))
            time.sleep(HEARTBEAT_SECONDS)

    def send_snapshot(self):
        frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident])
        stacks = {"MainThread": [frame.name for frame in frames]}
        self.client.tell("snapshot", snapshot=Snapshot(stacks, [f"allreduce of worker {self.worker}"]))

    def wait_for_the_others(self):
        self.waiting_since = time.monotonic()

    def ask(self, kind, **fields):
        return self.client.ask(kind, lambda: None, **fields)

    def meet(self):
        self.waiting_since = None
        if self.is_elastic:
            has_state = self.has_state or not self.ask("is_under_way")
            answer = self.ask("apply", introduction=self.host, has_state=has_state, missed_commits=0) or sys.exit(0)
        else:
            workers = list(range(int(os.environ["HOROVOD_SIZE"])))
            answer = 0, workers, self.ask("gather", key="init", workers=workers, value=self.host)
        self.generation, self.workers, hosts = answer
        self.has_state, key = True, str(self.generation)
        limits = True, 60, float(os.environ.get("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", 0))
        self.client.tell("enter", key=key, workers=self.workers, host=self.host, limits=limits, is_only_watched=False)
        with contextlib.suppress(ConnectionError):  # one is lost already, and the next generation will do without it
            self.ask("gather", key=f"entered{key}", workers=self.workers, value=None)
        publish(f"generation{key}", list(zip(self.workers, hosts, strict=True)))

    def train(self):
        self.meet()
        while not os.path.exists("finish"):
            if (command := Path(f"do{self.worker}")).exists():
                code = json.loads(command.read_text())
                command.unlink()
                exec(code)
            while self.commands:
                self.handle(self.commands.pop(0))
            time.sleep(0.01)
        return self.worker

    def handle(self, command):
        if command["type"] == "abort" and not self.is_elastic:
            raise HorovodInternalError(command["text"])
        if command.get("key") == str(self.generation) or command.get("generation") == self.generation:
            self.meet()


def train():
    return FakeWorker().train()


if __name__ == "__main__":
    train()
