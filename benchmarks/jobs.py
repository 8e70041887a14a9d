"""Running one job of a benchmark."""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import useful_time
from figures import ROUNDEL, Table, extract
from link import Host, elastic_launcher, rank_launchers

# A launcher is the start of a command line, up to the number of ranks.
HOROVODRUN = (str(Path(sysconfig.get_path("scripts"), "horovodrun")), "-np")
TORCHRUN = (
    *(sys.executable, "-m", "torch.distributed.run"),
    *("--standalone", "--local-addr=127.0.0.1", "--no-python", "--nproc-per-node"),
)

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    # Otherwise glibc returns large blocks to the kernel, and page faults drown the differences.
    "MALLOC_MMAP_THRESHOLD_": "2000000000",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
}


def run(script: str, arguments: Sequence[object], ranks: int, hosts: Sequence[Host], is_watched: bool = False) -> Table:
    """Run one job, on `hosts` if there are any, and return its figures. If it fails, exit with its output.

    Watching is off unless it is asked for, because its hooks would slow the peers, which use torch.distributed.
    """
    launcher = [*HOROVODRUN, str(ranks), "--watch" if is_watched else "--no-watch"]
    return _figures(rank_launchers(hosts, ranks) if hosts else [launcher], script, arguments)


def run_in(environment: Path, script: str, arguments: Sequence[object], ranks: int) -> Table:
    """The same with the original Horovod, under the MPI of its own environment."""
    launcher = [
        "env",
        "-u",
        "PYTHONPATH",
        f"PATH={environment / 'bin'}:{os.environ['PATH']}",
        "mpirun",
        "-np",
        str(ranks),
    ]
    return _figures([launcher], script, arguments, str(environment / "bin" / "python"))


def recover(survivors: int, hosts: Sequence[Host]) -> Table:
    """Run an elastic job whose rank 0 dies. That rank has a host name to itself, so that it goes alone."""
    with tempfile.TemporaryDirectory() as folder:
        prefix, names = elastic_launcher(hosts, Path(folder)) if hosts else ([], ["localhost"])
        slots = ["127.0.0.1:1", *(f"{name}:{survivors // len(names)}" for name in names)]
        flags = [str(survivors + 1), "--min-np", str(survivors), "-H", ",".join(slots)]
        return _figures([[*prefix, *HOROVODRUN, *flags]], "recovery.py", [f"{folder}/killed"])


def survive_kills(script: str, launcher: str, ranks: int, kills: int) -> dict[str, float]:
    """Run one of the useful_time scripts undisturbed and then with kills, and return the figures of the second job."""
    plain = [*(HOROVODRUN if launcher == ROUNDEL else TORCHRUN), str(ranks)]
    with tempfile.TemporaryDirectory() as calm, tempfile.TemporaryDirectory() as folder:
        if launcher != ROUNDEL:
            flags = ["--max-restarts=100", "--monitor-interval=0.01"]
        elif script == "trainer":
            flags = ["--max-restarts", "100", "--checkpoint-dir", f"{folder}/checkpoints"]
        else:  # Each rank has a host name to itself, so that it goes alone.
            hosts = ",".join(f"127.0.0.{number + 1}:1" for number in range(ranks))
            flags = ["--min-np", "1", "-H", hosts, "--blacklist-cooldown-range", "0.1", "0.1"]
        worker = [sys.executable, str(Path(__file__).with_name(f"useful_time_{script}.py")), launcher]
        _complete([[*plain, *worker, calm, "0"]])
        _complete([[*plain, *flags, *worker, folder, str(kills)]])
        return useful_time.figures_of(Path(folder), Path(calm), ranks)


def start_up(ranks: int) -> Table:
    """Time the launchers alone, on a program that does nothing."""
    row = {}
    for name, launcher in ((ROUNDEL, HOROVODRUN), ("torchrun", TORCHRUN)):
        start = time.perf_counter()
        _complete([[*launcher, str(ranks), "true"]])
        row[name] = (time.perf_counter() - start) * 1e3
    return {f"{ranks} x true (ms)": row}


def _figures(
    launchers: Iterable[Sequence[str]], script: str, arguments: Sequence[object], python: str = sys.executable
) -> Table:
    worker = [python, str(Path(__file__).with_name(script)), *map(str, arguments)]
    output = _complete([[*launcher, *worker] for launcher in launchers])
    if (table := extract(output)) is None:
        raise SystemExit(f"{output}\n{script} gave no figures")
    return table


def _complete(commands: Sequence[Sequence[str]]) -> str:
    """Run the commands side by side, and return their output. The first to fail ends the others."""
    with tempfile.TemporaryFile("a+", errors="replace") as log, ThreadPoolExecutor(len(commands)) as waiters:
        jobs = [subprocess.Popen(each, env=os.environ | ENVIRONMENT, stdout=log, stderr=log) for each in commands]
        try:
            exits = as_completed([waiters.submit(job.wait) for job in jobs])
            code = next(filter(None, (each.result() for each in exits)), 0)
        finally:
            for job in jobs:
                job.terminate()
        log.seek(0)
        output = log.read()
    if code:
        raise SystemExit(f"{output}\n{shlex.join(commands[0])} failed (exit code {code})")
    return output
