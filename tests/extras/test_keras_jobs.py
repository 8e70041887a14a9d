"""Whole scripts: elastic ones in jobs of their own, and the examples on the shared ranks."""

import contextlib
import io
import os
import re
import runpy
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from keras_jobs import JAX, TENSORFLOW, TORCH, keras_environment  # noqa: F401

import warm_python
from ranks import HOROVODRUN, on_ranks

HERE = Path(__file__).parent


def launch(folder, job, flags, *script):
    command = [*HOROVODRUN, "-np", "2", *flags, *warm_python.command(), *script]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | job.variables, capture_output=True, text=True, timeout=380
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("job", "loop"),
    [
        (TENSORFLOW, "tape"),
        pytest.param(TENSORFLOW, "fit", marks=pytest.mark.slow),
        pytest.param(JAX, "fit", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_an_elastic_job_survives_a_kill(tmp_path, job, loop):
    (tmp_path / "discover").write_text("#!/bin/sh\necho 127.0.0.1:1\necho 127.0.0.2:1\n")
    (tmp_path / "discover").chmod(0o700)
    flags = ["--min-np", "1", "--host-discovery-script", tmp_path / "discover"]
    if is_replaced := loop == "tape":
        flags += ["--blacklist-cooldown-range", "0.1", "0.1"]
    output = launch(tmp_path, job, flags, HERE / "keras_trainee.py", loop)
    assert "going back to the last commit" in output
    size = 2 if is_replaced else 1
    assert output.count(f"of {size} has the weights of one process") == size


@pytest.mark.usefixtures("keras_environment")
@on_ranks(TENSORFLOW, TORCH)
def test_example(tmp_path):
    name = "keras_digits" if os.environ["KERAS_BACKEND"] == "torch" else "tensorflow_digits"
    script, output, folder = str(HERE.parents[1] / "examples" / f"{name}.py"), io.StringIO(), os.getcwd()
    os.chdir(tmp_path)
    try:
        with mock.patch("sys.argv", [script, "--epochs", "3"]), contextlib.redirect_stdout(output):
            runpy.run_path(script, run_name="__main__")
    finally:
        os.chdir(folder)
    if os.environ["HOROVOD_RANK"] == "0":
        assert float(re.search(r"accuracy ([\d.]+)", output.getvalue())[1]) > 0.7
