"""The launcher and the workers agree that `inf` means no limit."""

import math
import subprocess
import sys

import pytest

from horovod._errors import ArgumentError
from horovod._settings import Settings
from horovod.runner._cli import describe_job, parse_command_line
from ranks import HOROVODRUN


@pytest.mark.parametrize(
    ("flag", "field"),
    [
        ("--start-timeout", "start_timeout"),
        ("--stall-check-warning-time-seconds", "stall_warning"),
        ("--stall-check-shutdown-time-seconds", "stall_limit"),
    ],
)
def test_an_infinite_flag_reaches_the_workers(flag, field):
    job = describe_job(parse_command_line(["-np", "1", flag, "inf", "true"]))
    assert getattr(Settings.from_environment(job.variables), field) == math.inf


def test_a_start_timeout_of_zero_is_the_default_in_a_worker_too():
    assert Settings.from_environment({"HOROVOD_START_TIMEOUT": "0"}).start_timeout == 600


@pytest.mark.parametrize("flags", [[], ["--min-np", "1"], ["--min-np", "1", "--elastic-timeout", "inf"]])
def test_a_job_runs_with_infinite_limits(flags, monkeypatch):
    for variable in ("HOROVOD_START_TIMEOUT", "HOROVOD_ELASTIC_TIMEOUT"):
        monkeypatch.setenv(variable, "inf")
    done = subprocess.run([*HOROVODRUN, "-np", "1", *flags, sys.executable, "-c", ""], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("flag", "variable", "text"),
    [
        ("--fusion-threshold-mb", "HOROVOD_FUSION_THRESHOLD", "inf"),
        ("--start-timeout", "HOROVOD_START_TIMEOUT", "nan"),
        ("--start-timeout", "HOROVOD_START_TIMEOUT", "-1"),
    ],
)
def test_both_refuse_the_same_values(flag, variable, text):
    with pytest.raises(SystemExit):
        parse_command_line(["-np", "1", f"{flag}={text}", "true"])
    with pytest.raises(ArgumentError, match=variable):
        Settings.from_environment({variable: text})
