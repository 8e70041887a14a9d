"""Running the Hugging Face and Lightning script whose recovery is tested, and reading what it leaves."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import warm_python
from horovod import _checkpoint_catalog as catalog
from ranks import HOROVODRUN

TRAINEE = Path(__file__).parent / "extras" / "recovering_trainee.py"
HUGGING_FACE, LIGHTNING = "transformers", "lightning.pytorch"


class Job:
    def __init__(self, folder, framework, ranks=2, **options):
        folder.mkdir(exist_ok=True)
        self.folder, self.framework, self.ranks, self.options = folder, framework, ranks, options

    def run(self, *flags, code=0, words=(), ranks=None, keeps=True, **options):
        """`code` is None for any failure."""
        options = self.options | options
        variables = {"TRAINEE": json.dumps(options), "HF_HUB_OFFLINE": "1"}
        if "device" not in options:
            variables["CUDA_VISIBLE_DEVICES"] = ""
        if "packages" in options:  # This folder's versions come before the installed ones.
            python, variables["PYTHONPATH"] = [sys.executable], options["packages"]
        else:
            python = warm_python.command("transformers.trainer", *([] if "device" in options else [LIGHTNING]))
        launcher = [*HOROVODRUN, "-np", str(ranks or self.ranks), *["--checkpoint-dir", "saved"] * keeps, *flags]
        done = subprocess.run(
            [*launcher, *python, TRAINEE, self.framework, *words],
            cwd=self.folder,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode != 0 if code is None else done.returncode == code, done.stdout
        return done.stdout

    def survive(self, *faults, flags=()):
        output = self.run("--max-restarts", str(len(faults)), *flags, faults=faults)
        assert len((self.folder / "starts-0").read_text()) == len(faults) + 1, output
        return output

    def results(self):
        return [json.loads((self.folder / f"result-{rank}.json").read_text()) for rank in range(self.ranks)]

    def batches(self):
        return max(len((self.folder / f"batches-{rank}").read_text()) for rank in range(self.ranks))

    def checkpoints(self):
        return catalog.checkpoints_in(self.folder / "saved")

    def for_the_framework(self, checkpoint):
        return str(checkpoint.path if self.framework == HUGGING_FACE else checkpoint.path / "lightning.ckpt")


def resumed_steps(output):
    return [int(step) for step in re.findall(r"resuming from \S+ \(step (\d+)", output)]
