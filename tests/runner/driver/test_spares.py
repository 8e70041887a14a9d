"""Spare processes, which have done a script's imports before a restart needs them.

`library` stands for PyTorch. It is installed in a user's site folder, and remembers what it saw as it was imported.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import fake_jobs
import psutil
import pytest

import namespaces
from horovod.runner._agent import free_port
from horovod.runner._agent.process_tree import is_alive
from waiting import wait_until

launch, cluster = fake_jobs.launch, namespaces.cluster
# These scripts report no steps, so the launcher must not wait for one.
IMPATIENT = [
    *(sys.executable, "-c"),
    "from horovod.runner._driver import spare_orders; spare_orders.PATIENCE_SECONDS = 0.25\n"
    "from horovod.runner.launch import run_commandline; run_commandline()",
]
LIBRARY = """
import os, random
from pathlib import Path
IS_COLD = "ROUNDEL_SPARE=" not in Path("/proc/self/environ").read_text()
SETTING, DRAW = os.environ.get("SETTING"), random.random()
"""
BODY = """
import json, os, signal, sys, time
import library
read = lambda name: library.Path("/proc/self", name).read_text()
rank, attempt = os.environ["RANK"], os.environ["ROUNDEL_RESTART_COUNT"]
facts = {
    "is_cold": library.IS_COLD, "setting": library.SETTING, "draw": library.DRAW, "hash": hash("text"),
    "pid": os.getpid(), "variables": dict(os.environ), "extra": getattr(library, "EXTRA", None),
    "process": {
        "argv": sys.argv, "path": sys.path, "name": __name__, "file": __file__, "leads": os.getsid(0) == os.getpid(),
        "policy": os.sched_getscheduler(0), "score": read("oom_score_adj"),
        "session": read("autogroup").split()[-1:] if os.path.exists("/proc/self/autogroup") else None,
        "descriptors": len(os.listdir("/proc/self/fd")), "stdin": os.readlink("/proc/self/fd/0")[:5],
        "signals": [line for line in read("status").splitlines() if line.startswith(("SigBlk", "SigIgn", "SigCgt"))],
        "hooks": repr([sys.getprofile(), type(os.environ), [type(each) for each in sys.meta_path]]),
    },
}
with open(f"draft{os.getpid()}", "w") as file:
    json.dump(facts, file)
os.rename(file.name, f"facts{attempt}.{rank}")
while not os.path.exists("finish") and not os.path.exists(f"raise{attempt}"):
    time.sleep(0.02)
if os.path.exists(f"raise{attempt}"):
    raise KeyError(input() if os.path.exists("asks") else "broken")
"""


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    base = tmp_path / "base"
    folder = Path(sysconfig.get_path("purelib", "posix_user", {"userbase": str(base)}))
    folder.mkdir(parents=True)
    monkeypatch.setenv("PYTHONUSERBASE", str(base))
    monkeypatch.setenv("PYTHONPATH", str(folder))
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    monkeypatch.setattr(fake_jobs, "HOROVODRUN", IMPATIENT)
    monkeypatch.chdir(tmp_path)
    (folder / "library.py").write_text(LIBRARY)
    Path("train.py").write_text(BODY)
    return folder


def write(path, *parts):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("\n".join(map(textwrap.dedent, parts)))


def start(launch, flags="-np 1 --max-restarts 1", words=("train.py",)):
    return launch(f"--verbose {flags}", [sys.executable, *words])


def facts(attempt, rank=0):
    return fake_jobs.published(f"facts{attempt}.{rank}")


def await_spares(launcher, count=1):
    def ready():
        pids = re.findall(r"a spare is ready, as process (\d+)", launcher.messages())
        return list(map(int, pids)) if len(pids) >= count else None

    return wait_until(ready)


def restart(attempt=0, size=1):
    """Kill the workers of this attempt, and return rank 0's facts from the next."""
    for pid in [facts(attempt, rank)["pid"] for rank in range(size)]:
        os.kill(pid, signal.SIGKILL)
    return facts(attempt + 1)


def test_every_restart_uses_spares_that_look_like_cold_workers(launch):
    launcher = start(launch, "-np 2 --max-restarts 2", ["-B", "-W", "error", "train.py", "-m", "a b"])
    for attempt in (0, 1):
        spares = await_spares(launcher, 2 * attempt + 2)[-2:]
        assert not list(Path().glob(f"facts{attempt + 1}.*"))
        restart(attempt, 2)
        assert {facts(attempt + 1, rank)["pid"] for rank in (0, 1)} == set(spares)
    for rank in (0, 1):
        cold, warm = facts(0, rank), facts(2, rank)
        assert (cold["is_cold"], warm["is_cold"]) == (True, False) and warm["process"] == cold["process"]
        assert warm["variables"].keys() == cold["variables"].keys()
        changed = {name for name, value in cold["variables"].items() if warm["variables"][name] != value}
        assert changed - {"ROUNDEL_COORDINATOR", "MASTER_PORT"} == {
            f"ROUNDEL_{n}" for n in ("JOB", "SECRET", "RESTART_COUNT")
        }
        assert "spare" not in warm["variables"].values()
    assert all(facts(2, 0)[seeded] != facts(2, 1)[seeded] for seeded in ("draw", "hash"))
    assert launcher.finish() == 0


def test_output_input_tracebacks_and_exit_codes_are_those_of_a_cold_start(site):
    write(site / "library.py", LIBRARY, "import warnings; print('loading'); warnings.warn('old', stacklevel=2)")
    Path("asks").touch()
    command = [*IMPATIENT, "--verbose", "-np", "1", "--max-restarts", "1", sys.executable, "train.py"]
    log = Path("log")
    with log.open("w") as file, subprocess.Popen(command, stdin=subprocess.PIPE, stdout=file, stderr=file) as launcher:
        try:
            wait_until(lambda: "a spare is ready" in log.read_text())
            assert log.read_text().count("loading") == 1
            for attempt in (0, 1):
                assert facts(attempt)["is_cold"] == (attempt == 0)
                Path(f"raise{attempt}").touch()
                launcher.stdin.write(b"typed\n")
                launcher.stdin.flush()
            assert launcher.wait(40) == 1
        finally:
            launcher.kill()
    cold, warm = (sorted(re.findall(r"(?m)^\[0\].*", part)) for part in log.read_text().split("restart 1 of 1"))
    assert (
        warm == cold and "[0]<stderr>:KeyError: 'typed'" in warm and any("train.py:3: UserWarning" in x for x in warm)
    )


@pytest.mark.parametrize(
    ("head", "is_cold"),
    [
        ("import os\nos.environ['SETTING'] = 'set'\nos.environ.setdefault('SETTING', 'other')", False),
        ("import os\nos.environ['SETTING'] = 'SET'.lower()", True),
        ("import sys\nsys.path.append('.')\nimport os\nos.environ['SETTING'] = 'set'", True),
    ],
)
def test_what_a_script_sets_before_its_imports_is_seen_by_them(launch, head, is_cold):
    write("train.py", head, BODY)
    launcher = start(launch)
    launcher.await_message("does not begin by importing a library" if is_cold else "a spare is ready")
    after = restart()
    assert (after["setting"], after["is_cold"]) == ("set", is_cold)


@pytest.mark.parametrize("words", [["train.py"], ["-m", "project.main"], ["-m", "project"]])
def test_the_users_modules_are_looked_into_but_never_run(launch, words):
    write("project/__init__.py", "'''Nothing but an import.'''\nimport json")
    write("project/parts/model.py", "import library\nopen('ran', 'a').write('x')")
    write("train.py", "from project.parts import model", BODY)
    for name in ("main", "__main__"):
        write(f"project/{name}.py", "from .parts.model import library", BODY)
    await_spares(start(launch, words=words))
    before = facts(0)
    assert Path("ran").read_text() == "x"
    after = restart()
    assert not after["is_cold"] and after["process"] == before["process"] and Path("ran").read_text() == "xx"


@pytest.mark.parametrize("edited", ["train.py", "library.py", "installed", "settings"])
def test_a_file_that_has_changed_since_means_a_cold_start(launch, site, edited):
    write("settings", "old")
    write(site / "library.py", LIBRARY, "EXTRA = open('settings').read(); print('loading')")
    launcher = start(launch)
    await_spares(launcher)
    facts(0)
    new = LIBRARY, "EXTRA = 'newer'; print('loading')"
    if edited == "train.py":
        write(edited, "import library; library.EXTRA = 'newer'", BODY)
    elif edited == "settings":
        write(edited, "newer")
    else:  # A new file beside the script hides the installed one.
        write(site / "library.py" if edited == "installed" else edited, *new)
    after = restart()
    assert (after["is_cold"], after["extra"]) == (True, "newer")
    assert launcher.finish() == 0 and launcher.log.read_text().count("loading") == 2
    assert re.search("starts without its spare, because .* has changed", launcher.messages())


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("os.environ['ROUNDEL_RESTART_COUNT']", "second reads ROUNDEL_RESTART_COUNT"),
        ("os.environ.copy()", "second reads"),
        ("open('ran', 'a').write('x')", "writes to .*ran"),
        ("import plugin", "would run .*plugin.py"),
        ("import subprocess; subprocess.run('printf x >>ran', shell=True)", "runs /bin/sh"),
        ("import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()", "a thread"),
        ("import socket; kept = socket.socket()", "keeps socket:.* open"),
    ],
)
def test_a_spare_stops_short_of_an_import_that_it_cannot_do_early(launch, site, line, reason):
    write(site / "second.py", "import os", line)
    write("plugin.py", "open('ran', 'a').write('x')")
    write("train.py", "import library, second", BODY)
    launcher = start(launch)
    await_spares(launcher)
    assert re.search(f"a spare was dropped, because .*{reason}", launcher.messages())
    facts(0)
    assert not Path("ran").exists() or Path("ran").read_text() == "x"
    assert not restart()["is_cold"]


def test_a_spare_that_opens_a_gpu_is_killed_in_the_middle_of_its_import(site, cluster):
    device = "/dev/nvidia0"  # It is a plain file, in a /dev that only this simulated host sees.
    cluster.near.shell(f"mount -t tmpfs none /dev; mknod -m 666 /dev/null c 1 3; touch {device}")
    write(
        site / "second.py",
        f"import library, time; kept = open({str(device)!r}); time.sleep(0 if library.IS_COLD else 99)",
    )
    write("train.py", "import library, second", BODY)
    flags = ["--verbose", "-np", "1", "--max-restarts", "1"]
    launcher = cluster.start(cluster.near, [*IMPATIENT, *flags, sys.executable, "train.py"])
    news = (line for line in launcher.stdout if "spare" in line)
    assert f"an import opens {device}" in next(news) and "a spare is ready" in next(news)


def test_a_spare_does_not_hide_a_module_of_the_users_with_its_own(launch):
    write("code/json.py", "")
    write("code/train.py", "import library, json, time", "time.sleep(99)")
    launcher = start(launch, words=["code/train.py"])
    launcher.await_message("json.py has the name of one of Python's modules")


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (["env", sys.executable, "train.py"], "the command is not"),
        ([sys.executable, "-c", BODY.replace("__file__", "None")], "the command is not"),
        (["./python", "train.py"], "the command is not"),
        (["plain/bin/python", "train.py"], "this Roundel is not installed for plain/bin/python"),
    ],
)
def test_a_command_that_would_not_wait_gets_no_spare(launch, command, reason):
    write("python", f'#!/bin/sh\nexec {sys.executable} "$@"')
    Path("python").chmod(0o700)
    if "plain" in command[0]:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", "plain"], check=True)
    launcher = launch("--verbose -np 1 --max-restarts 1", command)
    launcher.await_message(f"no spares, because {reason}")
    assert restart()["is_cold"] and launcher.finish() == 0


def test_one_flag_turns_spares_off(launch):
    launcher, other = start(launch, "-np 1 --max-restarts 1 --no-spares"), start(launch, "-np 2 --max-restarts 1")
    await_spares(other, 2)
    assert launcher.finish() == 0 and "spare" not in launcher.messages()


@pytest.mark.parametrize("ending", ["finish", "kill the launcher", "kill the agent"])
def test_a_spare_ends_with_its_job(launch, site, monkeypatch, tmp_path, ending):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    write(site / "library.py", LIBRARY, "import tempfile; KEPT = tempfile.TemporaryDirectory()")
    launcher = start(launch)
    spare = psutil.Process(await_spares(launcher)[0])
    if ending == "finish":
        assert launcher.finish() == 0 and not os.listdir("scratch")
    else:
        (launcher.process if ending == "kill the launcher" else spare.parent()).kill()
    wait_until(lambda: not is_alive(spare))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_spare_that_was_killed_or_stopped_costs_only_time(launch, number):
    launcher = start(launch)
    os.kill(await_spares(launcher)[0], number)
    assert restart()["is_cold"] and launcher.finish() == 0


def test_a_restart_ends_what_the_workers_left_behind(launch):
    leaves = "import library, subprocess\nlibrary.EXTRA = subprocess.Popen(['setsid', 'sleep', '99']).pid"
    write("train.py", leaves, BODY)
    await_spares(start(launch))
    daemon, memory = facts(0)["extra"], Path(f"/dev/shm/roundel-{facts(0)['variables']['ROUNDEL_JOB']}-left")
    memory.touch()
    assert not restart()["is_cold"] and not psutil.pid_exists(daemon) and not memory.exists()


@pytest.mark.parametrize("reads_its_rank", [False, True])
def test_an_elastic_job_replaces_a_worker_with_a_spare(launch, site, reads_its_rank):
    write(site / "library.py", LIBRARY, "EXTRA = os.environ['RANK']" * reads_its_rank)
    write("train.py", "import library, runpy", f"runpy.run_path({fake_jobs.FAKE_WORKER[1]!r}, run_name='__main__')")
    launcher = start(launch, "-np 2 --min-np 1 --blacklist-cooldown-range 0.1 0.1")
    (spare,) = await_spares(launcher)
    fake_jobs.published("generation0")
    fake_jobs.run_in_worker(0, fake_jobs.KILL)
    newcomer = fake_jobs.published("started2")
    assert (newcomer["pid"] != spare, newcomer["HOROVOD_RANK"]) == (reads_its_rank, "1")
    assert ("have read RANK, which has changed" in launcher.messages()) == reads_its_rank


def test_hosts_without_ssh_keep_their_spares(launch, monkeypatch):
    monkeypatch.setenv("ROUNDEL_SECRET", "x" * 16)
    flags = f"-np 2 --max-restarts 1 --coordinator 127.0.0.1:{free_port()} --num-hosts 2"
    leader, other = (start(launch, f"{flags} --host-rank {rank}") for rank in (0, 1))
    spares = await_spares(leader, 2)
    restart(size=2)
    assert {facts(1, rank)["pid"] for rank in (0, 1)} == set(spares)
    assert leader.finish() == other.end()[0] == 0


def test_a_host_that_ssh_reaches_keeps_its_spare_until_the_launcher_is_killed(cluster):
    flags = ["--verbose", "-np", "1", "-H", namespaces.FAR, "--max-restarts", "2", *cluster.ssh_flags]
    launcher = cluster.start(cluster.near, [*IMPATIENT, *flags, sys.executable, "train.py"])
    spares = (int(found[1]) for line in launcher.stdout if (found := re.search(r"ready, as process (\d+)", line)))
    assert next(spares) == restart()["pid"]
    spare = psutil.Process(next(spares))
    launcher.kill()
    wait_until(lambda: not is_alive(spare))


TORCH_SCRIPT = """
    import os, sys, time
    import torch
    import horovod.torch as hvd

    hvd.init()
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1.0))
    weight.sum().backward()
    optimizer.step()
    if os.environ["ROUNDEL_RESTART_COUNT"] == "0":
        while not os.path.exists("fail"):
            time.sleep(0.02)
        sys.exit(3)
    print(f"[{os.getpid()}, {weight.item()}]")
"""


def test_a_spare_imports_pytorch_once_the_job_has_taken_a_step(launch, monkeypatch):
    monkeypatch.setattr(fake_jobs, "HOROVODRUN", [sys.executable, "-m", "horovod.runner"])
    write("train.py", TORCH_SCRIPT)
    launcher = start(launch)

    def spares():  # On a busy machine a spare gets no time until it is called, so it need not become ready.
        with contextlib.suppress(psutil.Error):
            processes = psutil.Process(launcher.process.pid).children(recursive=True)
            return [each.pid for each in processes if "," in each.environ().get("ROUNDEL_SPARE", "")]

    (spare,) = wait_until(spares)
    Path("fail").touch()
    assert launcher.process.wait(120) == 0 and "dropped" not in launcher.messages()
    assert json.loads(re.search(r"<stdout>:(.*)", launcher.log.read_text())[1]) == [spare, -1.0]
