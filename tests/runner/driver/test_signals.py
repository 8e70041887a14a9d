"""Which processes a signal to the launcher reaches."""

import signal
import sys
from pathlib import Path

import fake_jobs
import pytest

from horovod.runner._driver.signals import WarningRounds
from waiting import wait_until

launch = fake_jobs.launch

# On a signal, the program writes what its loader answers. A loader that got the signal too cannot answer.
PROGRAM = """
import multiprocessing, os, signal, sys, time
from pathlib import Path

def load(line):
    while True:
        line.send(line.recv())

def save(number, _):
    time.sleep(0.2)
    ours.send(signal.Signals(number).name)
    answer = ours.recv()
    print("saved")
    Path(answer + rank).touch()
    if number == signal.SIGTERM:
        os._exit(0)

if __name__ == "__main__":
    rank, (ours, theirs) = os.environ["RANK"], multiprocessing.Pipe()
    multiprocessing.get_context(sys.argv[1]).Process(target=load, args=(theirs,), daemon=True).start()
    theirs.close()
    ours.send(None), ours.recv()
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, save)
    Path("ready" + rank).touch()
    while not os.path.exists("finish"):
        time.sleep(0.01)
"""
WRAPPERS = {
    "none": [],
    "shell": ["sh", "-c", '"$@"; touch next', "sh"],
    "script with a trap and a pipe": ["bash", "-c", 'trap "true" EXIT; "$@" | cat; touch next', "bash"],
    "python": [sys.executable, "-c", "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"],
}


def await_files(stem):
    wait_until(lambda: Path(f"{stem}0").exists() and Path(f"{stem}1").exists(), 20)


@pytest.mark.parametrize(("wrapper", "method"), [*((name, "fork") for name in WRAPPERS), ("none", "spawn")])
def test_signals_reach_the_program_and_not_its_loader(launch, wrapper, method):
    Path("job.py").write_text(PROGRAM)
    launcher = launch("-np 2 --grace-seconds inf", [*WRAPPERS[wrapper], sys.executable, "job.py", method])
    await_files("ready")
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
        launcher.process.send_signal(number)
        await_files(number.name)
    assert launcher.end() == (143, "the job was stopped by SIGTERM")
    assert not Path("next").exists()


def test_a_warning_ends_neither_the_launcher_nor_its_agent(launch):
    script = (
        'trap "touch warned$RANK" USR1; kill -USR1 $PPID; touch ready$RANK; until [ -e finish ]; do sleep 0.05; done'
    )
    launcher = launch("-np 2", ["sh", "-c", script])
    await_files("ready")
    launcher.process.send_signal(signal.SIGUSR1)
    await_files("warned")
    assert launcher.finish() == 0


def test_a_worker_is_killed_when_its_grace_is_over(launch):
    launcher = launch("-np 2 --grace-seconds 0.2", ["sh", "-c", "trap '' TERM; touch ready$RANK; sleep 100"])
    await_files("ready")
    launcher.process.terminate()
    assert launcher.end()[0] == 143
    assert "have 0.2 s to save" in launcher.messages() and "killed ranks 0, 1" in launcher.messages()


def test_a_warning_to_every_host_counts_once():
    rounds = WarningRounds()
    arrivals = [("a", 0), ("b", 1), ("b", 2), ("a", 3), ("c", 60)]
    assert [rounds.is_new(signal.SIGUSR1, *arrival) for arrival in arrivals] == [True, False, True, False, True]
