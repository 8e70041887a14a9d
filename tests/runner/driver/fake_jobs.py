"""Launching and controlling jobs of fake workers. Import `launch` into a test file to use it."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import fake_worker
import pytest

from waiting import wait_until

HOROVODRUN = [sys.executable, "-m", "horovod.runner"]
FAKE_WORKER = [sys.executable, fake_worker.__file__]
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


class Launcher:
    def __init__(self, command, log):
        self.log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(command, stdout=file, stderr=file)

    def messages(self):
        """The launcher's own lines."""
        lines = self.log.read_text().splitlines()
        return "\n".join(line.removeprefix("horovodrun: ") for line in lines if line.startswith("horovodrun: "))

    def await_message(self, text):
        wait_until(lambda: text in self.messages())

    def end(self):
        """The exit code and the very last line."""
        code = self.process.wait(40)
        assert "horovod/runner/_" not in self.log.read_text(), self.log.read_text()
        return code, ["", *self.log.read_text().splitlines()][-1].removeprefix("horovodrun: ")

    def finish(self):
        Path("finish").touch()
        return self.end()[0]


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    launchers = []

    def start(flags, command=FAKE_WORKER):
        launchers.append(Launcher([*HOROVODRUN, *flags.split(), *command], tmp_path / f"log{len(launchers)}"))
        return launchers[-1]

    with tempfile.TemporaryDirectory() as short:  # a socket's path has room for about 100 bytes
        monkeypatch.setenv("ROUNDEL_STATUS_DIR", short)
        yield start
        for launcher in launchers:
            launcher.process.kill()
            launcher.process.wait()
            print(launcher.log.read_text())


def published(name):
    wait_until(Path(name).exists)
    return json.loads(Path(name).read_text())


def generation(number):
    """Its workers in rank order, once it has formed."""
    return [worker for worker, _ in published(f"generation{number}")]


def run_in_worker(worker, code):
    fake_worker.publish(f"do{worker}", code)


def discover(script):
    """Make `./discover` do this from now on. It has no #! line."""
    Path("draft").write_text(script + "\n")
    Path("draft").chmod(0o700)
    Path("draft").rename("discover")


def list_hosts(*hosts):
    discover("\n".join(f"echo {host}" for host in hosts))
