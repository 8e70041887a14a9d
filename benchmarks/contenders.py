"""Who competes, and how one job of each is run."""

import os
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from figures import Figures, extract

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

    def run(self, script: str, arguments: Sequence[str], ranks: int) -> Figures:
        """Run one job and return its figures. If it fails, exit with its output."""
        worker = [sys.executable, str(Path(__file__).with_name(script)), *self.arguments, *arguments]
        job = subprocess.run(
            [*self.launcher, str(ranks), *worker],
            env=os.environ | ENVIRONMENT,
            capture_output=True,
            text=True,
            errors="replace",
        )
        figures = extract(job.stdout)
        if job.returncode != 0 or figures is None:
            raise SystemExit(f"{job.stdout}{job.stderr}\n{self.name} failed in {script} (exit code {job.returncode})")
        return figures


ROUNDEL = Contender("roundel", HOROVODRUN, ("horovod",))
GLOO = Contender("gloo", TORCHRUN, ("gloo",))
DDP = Contender("ddp", TORCHRUN, ("gloo",))
ALONE = Contender("alone", TORCHRUN, ("gloo", "--alone"))
