"""--log-level and its relatives, in the launcher and in workers."""

import re
import subprocess
import sys

import pytest

from ranks import HOROVODRUN

LOG_AT_EACH_LEVEL = """
import logging
from horovod import _logging
_logging.configure()
for level in (5, 10, 20, 30, 40, 50):
    logging.getLogger("horovod._core").log(level, "level %d", level)
"""


@pytest.fixture(autouse=True)
def default_logging(monkeypatch):
    for variable in ("HOROVOD_LOG_LEVEL", "HOROVOD_LOG_HIDE_TIME"):
        monkeypatch.delenv(variable, raising=False)


def stderr_of(flags, script=LOG_AT_EACH_LEVEL):
    command = [*HOROVODRUN, "-np", "1", *flags.split(), sys.executable, "-c", script]
    return subprocess.run(command, capture_output=True, text=True).stderr


@pytest.mark.parametrize(
    ("flags", "variable", "lowest"),
    [
        ("", "", 30),
        ("", "nonsense", 30),
        ("", "info", 20),
        ("--verbose", "error", 20),
        ("--verbose", "debug", 10),
        ("--log-level trace", "error", 5),
        ("--log-level FATAL", "", 50),
    ],
)
def test_the_level_holds_for_launcher_and_workers(flags, variable, lowest, monkeypatch):
    monkeypatch.setenv("HOROVOD_LOG_LEVEL", variable)
    stderr = stderr_of(flags)
    assert min(map(int, re.findall(r"Roundel: .*level (\d+)", stderr))) == lowest
    assert ("starting rank 0" in stderr) == (lowest <= 20)
    assert ("exited with code 0" in stderr) == (lowest <= 10)


@pytest.mark.parametrize(
    ("flags", "has_time"),
    [
        ("--verbose", False),
        ("--verbose --log-with-timestamp", True),
        ("--log-level DEBUG", True),
        ("--log-level DEBUG --log-hide-timestamp", False),
    ],
)
def test_timestamps(flags, has_time):
    stderr = stderr_of(flags)
    for prefix in ("horovodrun", "Roundel"):
        assert prefix in stderr and bool(re.search(rf"{prefix}: \[\d{{4}}-", stderr)) == has_time


def test_the_cause_of_a_failure_is_shown_at_every_level():
    assert "exited with code 3" in stderr_of("--log-level FATAL", "exit(3)")


def test_the_users_configuration_is_left_alone():
    setup = (
        "import logging; own = logging.getLogger('horovod'); own.setLevel(40); own.addHandler(logging.StreamHandler())"
    )
    assert stderr_of("", setup + LOG_AT_EACH_LEVEL) == "[0]<stderr>:level 40\n[0]<stderr>:level 50\n"


def test_a_replaced_stderr_is_followed():
    later = "import sys; sys.stderr = sys.stdout; logging.getLogger('horovod').error('later')"
    assert "later" not in stderr_of("", LOG_AT_EACH_LEVEL + later)
