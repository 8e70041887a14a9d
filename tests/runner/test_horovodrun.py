"""horovodrun from outside, with real processes."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from horovod._control.cores import usable_cores
from horovod._control.rpc import wire
from waiting import wait_until

HOROVODRUN = [sys.executable, "-m", "horovod.runner"]
PRELUDE = """
import json, os, signal, subprocess, sys, time
from pathlib import Path
rank = int(os.environ["HOROVOD_RANK"])

def announce(value=None):
    Path(f"draft{rank}").write_text(json.dumps(value))
    os.rename(f"draft{rank}", f"announced{rank}")

def await_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""
LITTER = """
from horovod._control.placement import shared_memory_prefix
name = shared_memory_prefix(os.environ["ROUNDEL_JOB"]) + str(rank)
files = [f"/dev/shm/{name}", f"/dev/shm/sem.{name}"]
for file in files:
    Path(file).touch()
child = subprocess.Popen(["sleep", "100"])
daemon = subprocess.check_output("trap '' TERM; sleep 100 >/dev/null & echo $!", shell=True, start_new_session=True)
announce({"pids": [os.getpid(), child.pid, int(daemon), os.getppid()], "files": files})
await_file("go")
"""
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and /dev/shm")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def launch():
    launchers = []

    def start(body, *arguments, ranks=2, wrapper=(), stderr=subprocess.PIPE):
        Path("job.py").write_text(PRELUDE + textwrap.dedent(body))
        command = [*HOROVODRUN, "-np", str(ranks), *wrapper, sys.executable, "job.py", *arguments]
        launchers.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr))
        return launchers[-1]

    yield start
    for launcher in launchers:
        with launcher:
            launcher.kill()


def finish(launcher):
    stdout, stderr = launcher.communicate(timeout=25)
    return launcher.returncode, stdout, (stderr or b"").decode()


def announcements():
    files = [Path("announced0"), Path("announced1")]
    wait_until(lambda: all(file.exists() for file in files))
    return [json.loads(file.read_text()) for file in files]


def process_status(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def is_running(pid):
    try:
        return process_status(pid)[0] != "Z"
    except OSError:
        return False


def is_gone(leftovers):
    return not any(map(is_running, leftovers["pids"])) and not any(map(os.path.exists, leftovers["files"]))


def test_no_framework_is_imported():
    check = "import sys, horovod.runner.launch, horovod.runner._agent.server; assert not heavy & set(sys.modules)"
    heavy = {"torch", "numpy", "psutil", "yaml", "cloudpickle", "charset_normalizer"}
    subprocess.run([sys.executable, "-c", f"heavy = {heavy}; {check}"], check=True)


def test_arguments_arrive_as_typed(launch):
    arguments = ["a b", "", "$HOME", "*", "; echo 'x\"", "-np", "--", "--help", "é\n", os.fsdecode(b"\xff")]
    assert finish(launch("announce(sys.argv[1:])", *arguments, wrapper=["--"])) == (0, b"", "")
    assert announcements() == [arguments, arguments]


def test_environment(launch, monkeypatch):
    monkeypatch.setenv("RANK", "9")
    monkeypatch.setenv("USERS_OWN", "kept")
    monkeypatch.delenv("MASTER_PORT", raising=False)
    launcher = launch("announce(dict(os.environ))")
    first, second = announcements()
    for name in ("HOROVOD_RANK", "HOROVOD_LOCAL_RANK", "RANK", "LOCAL_RANK"):
        assert (first[name], second[name]) == ("0", "1")
    for name in ("HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        assert first[name] == second[name] == "2"
    for name in ("ROUNDEL_COORDINATOR", "ROUNDEL_SECRET", "ROUNDEL_JOB", "MASTER_ADDR", "MASTER_PORT", "USERS_OWN"):
        assert first[name] == second[name]
    assert first["HOROVOD_HOSTNAME"] == socket.gethostname()
    assert finish(launcher)[0] == 0


def test_master_port_is_free(launch):
    body = "import socket; socket.create_server((os.environ['MASTER_ADDR'], int(os.environ['MASTER_PORT']))).close()"
    assert finish(launch(body, ranks=1))[0] == 0


@pytest.mark.parametrize("chosen", ["", "7"])
def test_two_names_for_this_host_are_two_hosts_that_share_its_cores(launch, monkeypatch, chosen):
    monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    assert finish(launch("announce(dict(os.environ))", wrapper=["-H", "localhost:1,127.0.0.9:4"]))[0] == 0
    for rank, (name, variables) in enumerate(zip(["localhost", "127.0.0.9"], announcements(), strict=True)):
        assert (variables["HOROVOD_HOSTNAME"], variables["HOROVOD_CROSS_RANK"]) == (name, str(rank))
        assert variables["ROUNDEL_COORDINATOR"].startswith("127.0.0.1:")
        assert variables["OMP_NUM_THREADS"] == (chosen or str(max(1, usable_cores() // 2)))


def test_flags_beat_the_config_file_which_beats_the_environment(launch, monkeypatch):
    monkeypatch.setenv("HOROVOD_CYCLE_TIME", "9")
    Path("job.yaml").write_text("params:\n  fusion_threshold_mb: 32\n  cycle_time_ms: 2.5\n")
    flags = ["--config-file", "job.yaml", "--fusion-threshold-mb", "0", "--no-stall-check", "--start-timeout", "70"]
    assert finish(launch("announce(dict(os.environ))", wrapper=[*flags, "--mpi", "--mpi-args=-x A"]))[0] == 0
    expected = {"FUSION_THRESHOLD": "0", "CYCLE_TIME": "2.5", "STALL_CHECK_DISABLE": "1", "START_TIMEOUT": "70"}
    assert {name: announcements()[0][f"HOROVOD_{name}"] for name in expected} == expected


@pytest.mark.parametrize(("level", "used"), [("error", "INFO"), ("debug", "DEBUG")])
def test_verbose_beats_a_quieter_level_in_the_config_file(launch, level, used):
    Path("job.yaml").write_text(f"logging:\n  level: {level}\n")
    assert finish(launch("announce(dict(os.environ))", wrapper=["--config-file", "job.yaml", "--verbose"]))[0] == 0
    assert announcements()[0]["HOROVOD_LOG_LEVEL"].upper() == used


def test_output_files_and_timestamps(launch):
    flags = ["--output-filename", "logs", "--prefix-output-with-timestamp"]
    stdout = finish(launch("print('hi', end='')", wrapper=flags))[1].decode()
    for text in (stdout, Path("logs/rank.1/stdout").read_text()):
        assert re.search(r"\d\d:\d\d:\d\d \d{4}\[1\]<stdout>:hi\n", text)


def test_a_caller_without_the_secret_neither_ends_nor_stalls_the_job(launch):
    launcher = launch("announce(os.environ['ROUNDEL_COORDINATOR']); await_file('go')")
    host, port = announcements()[0].split(":")
    with socket.create_connection((host, int(port))):
        with pytest.raises(PermissionError):
            wire.connect(host, int(port), "another job's secret")
        Path("go").touch()
        assert finish(launcher) == (0, b"", "")


def test_check_build():
    assert "[X] PyTorch" in subprocess.check_output([*HOROVODRUN, "--check-build"], text=True)


def test_output_is_prefixed_and_byte_safe(launch):
    code, stdout, stderr = finish(launch(r"os.write(1, b'\xff\nlast'); print('oops', file=sys.stderr)"))
    assert code == 0
    assert sorted(stdout.splitlines()) == [
        b"[%d]<stdout>:%s" % (r, text) for r in (0, 1) for text in (b"last", b"\xff")
    ]
    assert sorted(stderr.splitlines()) == ["[0]<stderr>:oops", "[1]<stderr>:oops"]


def test_long_lines_stay_whole_when_both_streams_share_a_pipe(launch):
    body = "for _ in range(20): print(str(rank) * 100_000); print(str(rank) * 100_000, file=sys.stderr)"
    lines = finish(launch(body, ranks=3, stderr=subprocess.STDOUT))[1].decode().splitlines()
    expected = [f"[{rank}]<{stream}>:{str(rank) * 100_000}" for rank in range(3) for stream in ("stderr", "stdout")]
    assert sorted(lines) == sorted(expected * 20)


def test_lines_and_bars_arrive_while_the_job_runs(launch):
    launcher = launch(r"print('hello'); print('\r50%', end=''); await_file('go')", ranks=1)
    expected = b"[0]<stdout>:hello\n[0]<stdout>:50%"
    assert launcher.stdout.read(len(expected)) == expected


@pytest.mark.parametrize("reader", ["closed", "stalled"])
def test_the_job_does_not_wait_for_a_reader_that_is(launch, reader):
    launcher = launch("for _ in range(300): print('x' * 100_000)\nannounce()")
    if reader == "closed":
        launcher.stdout.close()
    announcements()
    if reader == "stalled":
        assert b"horovodrun: dropped" in launcher.stdout.read()
    assert launcher.wait(25) == 0
    assert launcher.stderr.read() == b""


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [("sys.exit(3)", 3, "exited with code 3"), ("os.kill(os.getpid(), 9)", 137, "was killed by SIGKILL (signal 9)")],
)
def test_one_failure_ends_the_job(launch, fault, code, words):
    exit_code, _, stderr = finish(launch(f"if rank == 1: {fault}\ntime.sleep(100)"))
    assert exit_code == code
    assert stderr == f"horovodrun: rank 1 on {socket.gethostname()} {words}\n"


def test_a_rank_that_ignores_sigterm_is_killed(launch):
    body = """
        if rank == 1:
            await_file("announced0")
            sys.exit(3)
        signal.signal(signal.SIGTERM, lambda *_: print("not yet"))
        announce()
        time.sleep(100)
    """
    code, stdout, stderr = finish(launch(body))
    assert (code, stdout) == (3, b"[0]<stdout>:not yet\n")
    assert "killed rank 0" in stderr


def test_a_clean_exit_ends_no_other_rank(launch):
    assert finish(launch("if rank: time.sleep(1.5); print('done')")) == (0, b"[1]<stdout>:done\n", "")


@pytest.mark.parametrize(
    ("number", "wrapper"),
    [(signal.SIGINT, []), (signal.SIGTERM, []), (signal.SIGTERM, ["sh", "-c", '"$@"; true', "sh"])],
)
def test_a_signal_leaves_time_to_save(launch, number, wrapper):
    body = """
        def save(number, frame):
            time.sleep(4.5 * rank)
            Path(f"saved{rank}").write_text(str(number))
            sys.exit(1)
        signal.signal(int(sys.argv[1]), save)
        announce()
        time.sleep(100)
    """
    launcher = launch(body, str(number.value), wrapper=wrapper)
    announcements()
    launcher.send_signal(number)
    code, _, stderr = finish(launcher)
    assert code == 128 + number
    assert stderr.endswith(f"stopped by {number.name}\n")
    assert Path("saved0").read_text() == Path("saved1").read_text() == str(number.value)


def test_a_second_ctrl_c_kills(launch):
    launcher = launch("signal.signal(signal.SIGINT, signal.SIG_IGN); announce(); time.sleep(100)")
    announcements()
    launcher.send_signal(signal.SIGINT)
    assert b"to save" in launcher.stderr.readline()
    time.sleep(0.2)
    launcher.send_signal(signal.SIGINT)
    code, _, stderr = finish(launcher)
    assert code == 130
    assert "killed ranks 0, 1" in stderr


@needs_linux
def test_a_finished_job_leaves_nothing(launch):
    Path("go").touch()
    assert finish(launch(LITTER))[0] == 0
    assert all(map(is_gone, announcements()))


@needs_linux
@pytest.mark.parametrize("victim", ["launcher", "guard", "agent"])
def test_nothing_is_left_after_killing_the(launch, victim):
    launcher = launch(LITTER)
    leftovers = announcements()
    agent = leftovers[0]["pids"][-1]
    guard = int(process_status(agent)[1])
    os.kill({"launcher": launcher.pid, "guard": guard, "agent": agent}[victim], signal.SIGKILL)
    code, _, stderr = finish(launcher)
    wait_until(lambda: all(map(is_gone, leftovers)) and not is_running(guard))
    assert code != 0
    assert "Traceback" not in stderr
    assert victim == "launcher" or "lost the agent" in stderr


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["-np", "0", "true"], 2, "at least 1"),
        (["-np", "-1", "true"], 2, "at least 1"),
        (["-np", "two", "true"], 2, "whole number"),
        (["true"], 2, "-np is required"),
        (["-np", "2"], 2, "no command"),
        (["-np", "3", "-H", "localhost:2", "true"], 2, "3 ranks do not fit in 2 slots"),
        (["-np", "1", "--hosts=-v:1", "true"], 2, "no '-' first"),
        (["-np", "1", "--hostfile", "nowhere", "true"], 2, "cannot read the hostfile nowhere"),
        (["-np", "1", "--config-file", "nowhere", "true"], 2, "cannot read the config file nowhere"),
        (["-np", "1", "--network-interface", "none0", "true"], 1, "no network interface 'none0'"),
        (["-np", "1", "--min-np", "2", "true"], 2, "more than -np"),
        (["-np", "1", "--output-filename", "train.py", "true"], 2, "takes a folder"),
        (["-np", "2", "--coordinator", "localhost", "true"], 2, "needs HOST:PORT"),
        (["-np", "2", "--coordinator", "localhost:1", "true"], 2, "needs --num-hosts"),
        (["-np", "2", "--coordinator", "localhost:1", "--num-hosts", "2", "true"], 2, "needs a secret"),
        (["-np", "2", "no-such-program"], 127, "command not found"),
        (["-np", "2", "python train.py"], 127, "remove the quotes"),
        (["-np", "2", "A=1", "true"], 127, "to set a variable"),
        (["-np", "2", "train.py"], 127, "`python train.py`"),
        (["-np", "2", "./train.py"], 126, "chmod +x ./train.py"),
        (["-np", "2", "./"], 126, "is a directory"),
        (["-np", "2", "./bare"], 126, "no #! line"),
        (["-np", "2", "./windows"], 127, "Windows line ending"),
    ],
)
def test_bad_input_names_the_cause(arguments, code, words):
    Path("train.py").touch()
    for name, text in {"bare": b"true\n", "windows": b"#!/bin/sh\r\n"}.items():
        Path(name).write_bytes(text)
        Path(name).chmod(0o700)
    done = subprocess.run([*HOROVODRUN, *arguments], capture_output=True, text=True, timeout=25)
    assert done.returncode == code
    assert done.stderr.count(words) == 1
    assert "Traceback" not in done.stderr
