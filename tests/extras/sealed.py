"""Run tests in one process inside a network namespace with no route out, since Ray probes outside addresses.

A test file that uses `inside` has a context manager `engine()`, whose value each test gets. Run as a script, this
file is that process.
"""

import contextlib
import importlib
import json
import os
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from namespaces import Machine

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"


@pytest.fixture(scope="module")
def sealed(request, tmp_path_factory):
    if os.geteuid() or not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        pytest.skip("needs root, ip, unshare and nsenter, to make a network namespace with no route out")
    folder = tmp_path_factory.mktemp("sealed")
    environment = os.environ | {
        "HOME": str(folder),  # Ray writes a token there
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, [HERE, HERE.parent, os.environ.get("PYTHONPATH")]))),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # Otherwise its workers starve on a busy machine
        "RAY_memory_monitor_refresh_ms": "0",  # Otherwise Ray kills workers when other programs fill memory
        "RAY_TMPDIR": "/run",  # the namespace's own, and short enough for a socket's path
        "SPARK_LOCAL_IP": "127.0.0.1",
        "PYSPARK_PYTHON": sys.executable,
    }
    with contextlib.closing(Machine("near", folder)) as machine:
        machine.shell("ip link set lo up; hostname localhost; mount -o remount,size=1g /dev/shm")
        assert not machine.shell("ip route")
        answers, answer_end = os.pipe()
        command = [*machine.prefix(folder), sys.executable, __file__, request.module.__name__, str(answer_end)]
        log = folder / "output"
        with log.open("w") as output:
            streams = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
            process = subprocess.Popen(command, env=environment, text=True, pass_fds=[answer_end], **streams)
        os.close(answer_end)
        with process, open(answers) as replies, log.open() as output:

            def run(name):
                print(name, file=process.stdin, flush=True)
                try:
                    while answer := replies.readline():
                        answered, failure = json.loads(answer)
                        if answered == name:  # and not a test that timed out
                            return failure
                    return "the process in the namespace has ended"
                finally:
                    print(output.read())

            yield run
            process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()


def inside(body):
    def test(sealed):
        if failure := sealed(body.__name__):
            pytest.fail(failure, pytrace=False)

    test.body = body
    return test


def job_processes():
    """The command lines of this namespace's agents and of their workers."""
    import psutil

    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            is_here = os.readlink(f"/proc/{process.pid}/ns/net") == os.readlink("/proc/self/ns/net")
            if is_here and "horovod.runner" in (line := " ".join(process.cmdline())):
                found.append(line)
    return found


def shared_memory():
    return [name for name in os.listdir("/dev/shm") if "roundel" in name]


def serve(module, answers):
    with module.engine() as engine:
        for line in sys.stdin:
            failure = ""
            try:
                getattr(module, line.strip()).body(engine)
            except (Exception, pytest.fail.Exception):
                failure = traceback.format_exc()
            print(json.dumps([line.strip(), failure]), file=answers, flush=True)


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[2]), False)
    with open(int(sys.argv[2]), "w") as answers:
        serve(importlib.import_module(sys.argv[1]), answers)
