"""Who competes, and how one job of each is run."""

import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from figures import Figures, extract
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


class Contender(NamedTuple):
    name: str
    launcher: tuple[str, ...]
    arguments: tuple[str, ...]

    def run(self, script: str, arguments: Sequence[str], ranks: int, hosts: Sequence[Host]) -> Figures:
        """Run one job, on `hosts` if there are any, and return its figures. If it fails, exit with its output."""
        launchers = rank_launchers(hosts, ranks) if hosts else [[*self.launcher, str(ranks)]]
        return self._figures(launchers, script, [*self.arguments, *arguments])

    def recover(self, survivors: int, hosts: Sequence[Host]) -> Figures:
        """Run an elastic job whose rank 0 dies. That rank has a host name to itself, so that it goes alone."""
        with tempfile.TemporaryDirectory() as folder:
            prefix, names = elastic_launcher(hosts, Path(folder)) if hosts else ([], ["localhost"])
            slots = ["127.0.0.1:1", *(f"{name}:{survivors // len(names)}" for name in names)]
            flags = [str(survivors + 1), "--min-np", str(survivors), "-H", ",".join(slots)]
            return self._figures([[*prefix, *self.launcher, *flags]], "recovery.py", [f"{folder}/killed"])

    def _figures(self, launchers: Iterable[Sequence[str]], script: str, arguments: Sequence[str]) -> Figures:
        worker = [sys.executable, str(Path(__file__).with_name(script)), *arguments]
        output = self._complete([[*launcher, *worker] for launcher in launchers])
        if (figures := extract(output)) is None:
            raise SystemExit(f"{output}\n{self.name} gave no figures in {script}")
        return figures

    def start_up(self, ranks: int) -> Figures:
        """Time the launcher alone, on a program that does nothing."""
        start = time.perf_counter()
        self._complete([[*self.launcher, str(ranks), "true"]])
        return {f"{ranks} x true (ms)": (time.perf_counter() - start) * 1e3}

    def _complete(self, commands: Sequence[Sequence[str]]) -> str:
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
            raise SystemExit(f"{output}\n{self.name} failed (exit code {code})")
        return output


ROUNDEL = Contender("roundel", HOROVODRUN, ("horovod",))
GLOO = Contender("gloo", TORCHRUN, ("gloo",))
DDP = Contender("ddp", TORCHRUN, ("gloo",))
BARE_TORCHRUN = Contender("torchrun", TORCHRUN, ())
ALONE = Contender("alone", TORCHRUN, ("gloo", "--alone"))
