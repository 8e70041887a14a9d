"""horovodrun --max-restarts."""

import signal
from pathlib import Path

import fake_jobs
import pytest
from fake_jobs import KILL, published, run_in_worker

from horovod.runner._agent import free_port
from waiting import wait_until

launch = fake_jobs.launch
FAILS_TWICE = ["sh", "-c", "echo try $ROUNDEL_RESTART_COUNT; [ $RANK = 0 ] || [ $ROUNDEL_RESTART_COUNT = 2 ] || exit 3"]


@pytest.mark.parametrize(("most", "code", "tries"), [(0, 3, 1), (1, 3, 2), (5, 0, 3)])
def test_a_job_restarts_until_it_succeeds_or_reaches_the_limit(launch, most, code, tries):
    launcher = launch(f"-np 2 --max-restarts {most} --output-filename logs", FAILS_TWICE)
    assert launcher.end()[0] == code
    assert Path("logs/rank.1/stdout").read_text() == "".join(f"[1]<stdout>:try {n}\n" for n in range(tries))
    assert launcher.messages().count("exited with code 3") == min(tries, 2)


@pytest.mark.parametrize("flags", ["", "--min-np 2"])
def test_a_restart_has_a_new_coordinator_and_new_workers(launch, flags):
    launcher = launch(f"-np 2 --max-restarts 1 {flags}")
    published("generation0")
    before = published("started0")
    Path("generation0").unlink()
    run_in_worker(1, KILL)
    wait_until(lambda: all(published(f"started{n}")["ROUNDEL_RESTART_COUNT"] == "1" for n in (0, 1)))
    published("generation0")
    assert all(published("started0")[name] != before[name] for name in ("pid", "ROUNDEL_JOB", "ROUNDEL_SECRET"))
    assert launcher.finish() == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_no_restart_follows_a_signal(launch, number):
    launcher = launch("-np 1 --max-restarts 3", ["sh", "-c", "touch ready; exec sleep 100"])
    wait_until(Path("ready").exists)
    launcher.process.send_signal(number)
    assert launcher.end()[0] == 128 + number
    assert "restart" not in launcher.messages()


@pytest.mark.parametrize(("flags", "program", "code"), [("-H localhost:1", "true", 2), ("", "no-such-program", 127)])
def test_no_restart_follows_a_usage_error(launch, flags, program, code):
    launcher = launch(f"-np 2 --max-restarts 3 {flags}", [program])
    assert launcher.end()[0] == code
    assert "restart" not in launcher.messages()


def meet(launch, monkeypatch, command):
    monkeypatch.setenv("ROUNDEL_SECRET", "x" * 16)
    flags = f"-np 2 --max-restarts 3 --coordinator 127.0.0.1:{free_port()} --num-hosts 2"
    return [launch(f"{flags} --host-rank {rank}", command) for rank in (0, 1)]


def test_hosts_without_ssh_restart_together(launch, monkeypatch):
    for launcher in meet(launch, monkeypatch, FAILS_TWICE):
        assert launcher.end()[0] == 0
        assert "restart 2 of 3" in launcher.messages()


def test_without_ssh_a_signal_to_one_host_reaches_all_and_none_restarts(launch, monkeypatch):
    script = 'trap "touch warned$RANK" USR1; touch ready$RANK; while true; do sleep 0.05; done'
    leader, other = meet(launch, monkeypatch, ["sh", "-c", script])
    wait_until(lambda: len(list(Path().glob("ready?"))) == 2)
    other.process.send_signal(signal.SIGUSR1)
    wait_until(lambda: len(list(Path().glob("warned?"))) == 2)
    leader.process.terminate()
    assert leader.end() == other.end() == (143, "the job was stopped by SIGTERM")
