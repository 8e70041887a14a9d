"""Running trainee.py as an elastic job, and auditing it against one plain process."""

import collections
import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import torch
import trainee

import warm_python
from ranks import HOROVODRUN
from waiting import wait_until

HOSTS = [f"127.0.0.{number}" for number in range(1, 7)]


def elastic_flags(folder, hosts, least):
    (folder / "hosts").write_text("".join(f"{host}:1\n" for host in hosts))
    (folder / "discover").write_text(f"#!/bin/sh\ncat {folder}/hosts\n")
    (folder / "discover").chmod(0o700)
    limits = ["--min-np", str(least), "--max-np", str(len(HOSTS)), "--blacklist-cooldown-range", "0.1", "0.1"]
    return [*limits, "--host-discovery-script", str(folder / "discover")]


class ElasticJob:
    def __init__(self, folder, hosts, least=1, variables=None, **plan):
        self.folder = folder
        (folder / "plan.json").write_text(json.dumps({"faults": [], "loaders": 0, "commits": True} | plan))
        (folder / "journal").touch()
        # Its own /dev/shm shows what this job has left, whatever else runs on the machine.
        self.memory = Path("/dev/shm", f"roundel-test-{os.getpid()}")
        self.memory.mkdir()
        self.has_own_memory = not subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode
        self.shared_before = set(os.listdir("/dev/shm"))
        mount = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /dev/shm && exec "$@"', self.memory]
        command = [*HOROVODRUN, "-np", str(len(hosts)), *elastic_flags(folder, hosts, least)]
        with (folder / "output").open("w") as output:
            self.launcher = subprocess.Popen(
                [*(mount if self.has_own_memory else []), *command, *warm_python.command(), trainee.__file__],
                cwd=folder,
                env=os.environ | {"OMP_NUM_THREADS": "1", "ELASTIC_TEST_JOB": str(folder)} | (variables or {}),
                stdout=output,
                stderr=output,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.launcher.poll() is None:
            self.show_stacks()
        self.launcher.kill()
        self.launcher.wait()
        subprocess.run(["rm", "-r", self.memory], check=True)
        print((self.folder / "output").read_text()[-30000:])

    def show_stacks(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if process.pid in {entry["pid"] for entry in self.journal("started")}:
                    process.send_signal(signal.SIGUSR1)
                    time.sleep(0.3)

    def journal(self, event=None):
        entries = map(json.loads, (self.folder / "journal").read_text().split("\n")[:-1])
        return [entry for entry in entries if event in (None, entry["event"])]

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if str(self.folder) in (process.environ().get("ELASTIC_TEST_JOB"), process.cwd()):
                    found.append(process)
        return found

    def audit(self):
        """Wait for the end, check everything, and return the committed steps."""
        assert self.launcher.wait(timeout=400) == 0
        wait_until(lambda: not self.processes())  # those that warm_python has killed are not the launcher's to wait for
        left = os.listdir(self.memory) if self.has_own_memory else set(os.listdir("/dev/shm")) - self.shared_before
        # A killed process leaves a file of conda's OpenMP library, and from Python 3.14 its loader's semaphores.
        assert [name for name in left if not name.startswith(("__KMP_", "sem.mp-"))] == []
        results = [torch.load(path, weights_only=True) for path in self.folder.glob("result-*.pt")]
        assert len({result["log"] for result in results}) == 1
        steps = [json.loads(line) for line in results[0]["log"].splitlines()]
        audit_samples(steps)
        expected = replay(steps)
        for result in results:
            torch.testing.assert_close(result["model"], expected, rtol=0, atol=0)
        return steps


def audit_samples(steps):
    rows, last_size = collections.defaultdict(list), {}
    for step in steps:
        rows[step["epoch"]] += step["rows"]
        last_size[step["epoch"]] = step["size"]
    assert list(rows) == list(range(len(rows)))
    for epoch, trained in rows.items():
        assert set(trained) == set(range(trainee.SAMPLES)), f"epoch {epoch} lost samples"
        assert len(trained) - trainee.SAMPLES < last_size[epoch], f"epoch {epoch} repeated samples"


def replay(steps):
    model, optimizer, schedule = trainee.build(seed=0)
    for step in steps:
        optimizer.zero_grad()
        trainee.loss_of(model, step["rows"]).backward()
        optimizer.step()
        schedule.step()
    return model.state_dict()
