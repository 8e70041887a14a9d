"""Input past any sensible size, and a launcher that is short of disk space or descriptors."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from horovod._errors import ArgumentError
from horovod._logging import launcher_logger
from horovod.runner._cli.config_file import parse_config
from horovod.runner._hosts.hostlist import parse_hostfile
from horovod.runner._text_files import decode

HOROVODRUN = shlex.join([sys.executable, "-m", "horovod.runner"])
needs_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(words, before=""):
    done = subprocess.run(
        ["sh", "-c", f"{before} exec {HOROVODRUN} {words}"], capture_output=True, text=True, timeout=25
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, done.stderr


def aliases(count, form):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {form.replace('@', f'*a{n}')}\n" for n in range(count))


BAD_CONFIGS = {
    "deep lists": "params: " + "[" * 2000 + "]" * 2000,
    "deep sections": "".join(f"{' ' * n}a:\n" for n in range(500)),
    "deep aliases": aliases(40, "[@]"),
    "doubling aliases": aliases(25, "[@, @]"),
    "doubling merges": aliases(14, "{<<: [@, @]}"),
    "a long value, repeated": f"a: &a {'x' * 100_000}\nb: [*a, *a, *a]",
    "an alias of itself": "params: &p {<<: *p}",
    "a merge of a number": "params: {<<: 3}",
}


@pytest.mark.parametrize("name", BAD_CONFIGS)
def test_a_config_file_past_the_limits_is_refused(name):
    with pytest.raises(ArgumentError, match=r"job\.yaml, line"):
        parse_config(BAD_CONFIGS[name], "job.yaml", launcher_logger({}))


def test_merge_keys_add_what_is_missing(capsys):
    text = """
        small: &small {fusion-threshold-mb: 1, cycle_time_ms: 1}
        large: &large {fusion_threshold_mb: 2, cycle_time_ms: 2, cache_capacity: 2}
        common: &common {stall_check: {enabled: false}}
        <<: *common
        params:
          <<: [*small, *large]
          cycle_time_ms: 3
    """
    expected = {"fusion_threshold_mb": 1, "cycle_time_ms": 3, "cache_capacity": 2, "stall_check": False}
    assert parse_config(text, "job.yaml", launcher_logger({})) == expected
    assert capsys.readouterr().err == ""


def test_long_runs_of_one_character_are_read():
    assert parse_hostfile("a" + " " * 2_000_000 + "slots=2", "hosts") == {"a": 2}
    assert decode(b"\r" * 2_000_000 + b"a\r\r\n", "hosts") == "\n" * 2_000_000 + "a\n"


@pytest.mark.parametrize(("text", "count"), [("a\n", 200_000), ("a", 2000)])
def test_a_hostfile_past_the_limits_is_refused(text, count):
    with pytest.raises(ArgumentError, match=r"hosts.* more than"):
        parse_hostfile(text * count, "hosts")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-np 1 --hostfile /dev/zero", "/dev/zero is larger"),
        ("-np 1 --config-file /dev/zero", "/dev/zero is larger"),
        ("-np 65537", "at most 65,536"),
        ("-np 2 --output-ranks 0-2", "names rank 2"),
        ("-np 2 --output-ranks 1-0", "ranks such as"),
    ],
)
def test_the_launcher_refuses(flags, words):
    code, errors = run(f"{flags} true")
    assert code == 2 and words in errors


@pytest.mark.parametrize(("limit", "size"), [(10, 1), (33, 2), (72, 40)])
def test_a_low_limit_on_open_files_is_named(limit, size):
    code, errors = run(f"-np {size} sleep 5", before=f"ulimit -n {limit};")
    assert code and "ulimit -n" in errors


def test_a_low_soft_limit_is_raised():
    assert run("-np 2 true", before="ulimit -Sn 12;") == (0, "")


@pytest.mark.parametrize("words", ["-np 1 seq 3", "--version"])
def test_a_closed_stdout_is_named(words):
    code, errors = run(f"{words} >&- <&-")
    assert code == 0 and "stdout is closed" in errors


def test_a_closed_stderr_does_no_harm():
    assert run("-np 1 seq 1 2>&- >log")[0] == 0
    assert Path("log").read_text() == "[0]<stdout>:1\n"


@needs_full_device
def test_a_full_stdout_is_reported_once():
    code, errors = run("-np 2 seq 50000 >/dev/full")
    assert code == 0 and errors.count("No space left") == 1


@needs_full_device
def test_a_full_output_folder_is_reported_once():
    Path("logs/rank.0").mkdir(parents=True)
    Path("logs/rank.0/stdout").symlink_to("/dev/full")
    code, errors = run("-np 1 --output-filename logs seq 50000")
    assert code == 0 and errors.count("logs cannot be written: No space left") == 1
