"""horovodrun --status."""

import os
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fake_jobs
import fake_worker
import pytest
from fake_jobs import HOROVODRUN, generation

import horovod
from waiting import wait_until

launch = fake_jobs.launch
NOBODY = 65534


def status():
    done = subprocess.run([*HOROVODRUN, "--status"], capture_output=True, text=True, timeout=25)
    return done.returncode, done.stdout + done.stderr


def folder():
    return Path(os.environ["ROUNDEL_STATUS_DIR"], f"roundel-{os.geteuid()}")


def test_every_job_is_shown_and_nothing_is_left(launch):
    first, second = launch("-np 2 -H localhost,127.0.0.2"), launch("-np 1", ["sleep", "100"])
    generation(0)
    wait_until(lambda: f"sleep 100\npid {second.process.pid}\nNo rank" in status()[1])
    table = rf"fake_worker.py\npid {first.process.pid}\n.*\n.*\n +1 +127.0.0.2 +7 +250.0 ms"
    wait_until(lambda: re.search(table, status()[1]))  # the figures come with a heartbeat
    assert folder().stat().st_mode & 0o777 == 0o700
    second.process.terminate()
    assert (second.end()[0], first.finish()) == (143, 0)
    assert not folder().exists()
    assert status()[0] == 1 and "no job of yours" in status()[1]


def test_a_function_is_shown(launch):
    with ThreadPoolExecutor() as pool:
        results = pool.submit(horovod.run, fake_worker.train)
        try:
            generation(0)
            assert status()[1].startswith(f"horovod.run(train)\npid {os.getpid()}\n")
        finally:
            Path("finish").touch()
    assert results.result() == [0]


@pytest.mark.parametrize("cleaner", [["--status"], ["-np", "1", "true"]])
def test_a_killed_launchers_socket_is_cleaned_up(launch, cleaner):
    launcher = launch("-np 1")
    generation(0)
    launcher.process.kill()
    launcher.process.wait()
    assert list(folder().iterdir())
    subprocess.run([*HOROVODRUN, *cleaner], capture_output=True, timeout=25)
    assert not folder().exists()


@pytest.mark.parametrize("flaw", ["mode", "link", "owner"])
def test_a_folder_that_is_not_private_is_not_used(launch, flaw):
    if flaw == "link":
        Path("elsewhere").mkdir(0o700)
        folder().symlink_to(Path("elsewhere").absolute())
    else:
        folder().mkdir()
        folder().chmod(0o755 if flaw == "mode" else 0o700)
    if flaw == "owner":
        if os.geteuid():
            pytest.skip("only root can give a folder away")
        os.chown(folder(), NOBODY, NOBODY)
    code, last = launch("-np 1", ["true"]).end()
    assert code == 0 and last.startswith("--status will not show this job")
    assert status()[0] == 1 and "mode 700" in status()[1]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_gets_no_answer_even_from_an_open_folder(launch):
    launch("-np 1")
    generation(0)
    (path,) = folder().iterdir()
    for each in (path, folder(), folder().parent):
        each.chmod(0o777)
    with socket.socket(socket.AF_UNIX) as line:
        os.seteuid(NOBODY)
        try:
            line.connect(str(path))
        finally:
            os.seteuid(0)
        assert line.recv(100) == b""
