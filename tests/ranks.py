"""Start ranks once, and run many tests inside them. Run as a script, this file is one of those ranks."""

import functools
import importlib.util
import inspect
import os
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Client, Listener, wait
from pathlib import Path
from typing import NamedTuple

import pytest

import warm_python

HOROVODRUN = [sys.executable, "-m", "horovod.runner"]


class Job(NamedTuple):
    size: int
    transport: str
    overlap: str
    hosts: str = ""  # a letter for each rank; those with the same one share a /dev/shm
    device: str = "cpu"  # the type of what own_device() returns in its ranks

    def __str__(self):
        if self.device == "cuda":
            return f"cuda-{self.transport}{self.size}"
        return self.hosts or f"{'shm' if self.transport == 'auto' else self.transport}{self.size}"


# Where buckets overlap the pass they are tiny, so that a small model has several.
SHM2, SHM3 = Job(2, "auto", "never"), Job(3, "auto", "always")
GLOO2, GLOO3 = Job(2, "gloo", "always"), Job(3, "gloo", "never")
HOSTS3 = Job(3, "auto", "always", "aba")
ALL_JOBS = (SHM2, SHM3, GLOO2, GLOO3, HOSTS3)
ON_OWN_HOST = 'mount --bind "$0/$HOROVOD_RANK" /dev/shm && exec "$@"'


class Pool:
    def __init__(self, job):
        self.folder = tempfile.TemporaryDirectory()
        address = os.path.join(self.folder.name, "socket")
        variables = {"ROUNDEL_TRANSPORT": job.transport, "ROUNDEL_OVERLAP": job.overlap, "OMP_NUM_THREADS": "1"}
        variables["TEST_DEVICE"] = job.device
        if job.overlap == "always":
            variables["HOROVOD_FUSION_THRESHOLD"] = "128"
        self.log = Path(self.folder.name, "log")
        prefix = ["unshare", "--mount", "sh", "-c", ON_OWN_HOST, self.folder.name] if job.hosts else []
        if job.hosts and subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
            pytest.skip("needs root, to give each host its own /dev/shm")
        for rank, host in enumerate(job.hosts):
            Path(self.folder.name, host).mkdir(exist_ok=True)
            Path(self.folder.name, str(rank)).symlink_to(host)
        with Listener(address) as listener, self.log.open("w") as log:
            command = [*HOROVODRUN, "-np", str(job.size), *prefix, *warm_python.command(), __file__, address]
            self.launcher = subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log)
            self.ranks = [listener.accept() for _ in range(job.size)]

    def run(self, path, name, arguments):
        """Return the first failure, or None."""
        for rank in self.ranks:
            rank.send((path, name, arguments))
        waiting = list(self.ranks)
        while waiting:
            for rank in wait(waiting):
                waiting.remove(rank)
                try:
                    if failure := rank.recv():
                        return failure
                except EOFError:
                    return f"a rank died:\n{self.log.read_text()}"
        return None

    def close(self):
        self.launcher.kill()
        self.launcher.wait()
        for rank in self.ranks:
            rank.close()
        self.folder.cleanup()


pools = {}


def marked(jobs):
    """The jobs as pytest parameters, with the `gpu` mark on those that need one."""
    return [pytest.param(job, marks=[pytest.mark.gpu] * (job.device == "cuda"), id=str(job)) for job in jobs]


def on_ranks(*jobs):
    """Run the test on every rank of each job, after hvd.init(). Its arguments must be picklable."""

    def decorate(test):
        @functools.wraps(test)
        def launch(job, **arguments):
            if job not in pools:
                pools[job] = Pool(job)
            failure = "interrupted"
            try:
                failure = pools[job].run(inspect.getfile(test), test.__name__, arguments)
            finally:
                if failure:  # the ranks may be out of step
                    pools.pop(job).close()
            if failure:
                pytest.fail(failure, pytrace=False)

        signature = inspect.signature(test)
        job = inspect.Parameter("job", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        launch.__signature__ = signature.replace(parameters=[job, *signature.parameters.values()])
        return pytest.mark.parametrize("job", marked(jobs or ALL_JOBS))(launch)

    return decorate


@functools.cache
def load(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    sys.path.append(str(Path(path).parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def serve(address):
    with Client(address) as tests:
        import torch

        import horovod.torch as hvd

        while True:
            path, name, arguments = tests.recv()
            try:
                hvd.init()
                torch.set_default_dtype(torch.float32)
                getattr(load(path), name).__wrapped__(**arguments)
                tests.send(None)
            except BaseException:
                tests.send(f"rank {os.environ['HOROVOD_RANK']}: {traceback.format_exc()}")


def run_script(folder, body, ranks=2, flags=(), prefix=(), timeout=300, **variables):
    """Run a job of its own, for tests that end or break it. Returns the exit code and the output."""
    script = Path(folder, "job.py")
    script.write_text(
        "import os, signal, sys, time\nimport torch\nimport horovod.torch as hvd\n" + inspect.cleandoc(body)
    )
    launcher = [*HOROVODRUN, "-np", str(ranks), *flags] if ranks else []
    done = subprocess.run(
        [*prefix, *launcher, *warm_python.command(), script],
        cwd=folder,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )
    return done.returncode, done.stdout


if __name__ == "__main__":
    serve(sys.argv[1])
