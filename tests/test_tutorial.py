"""Following docs/tutorial.md: its edits are made, and its commands must print what it shows."""

import os
import re
import shlex
import subprocess
import sysconfig
from pathlib import Path

import pytest

TUTORIAL = Path(__file__).resolve().parents[1] / "docs" / "tutorial.md"
VARIABLES = {"PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}", "BROWSER": "test -s %s"}


def edited(script, diff):
    before, after = ("".join(line[1:] + "\n" for line in diff.splitlines() if line[:1] != sign) for sign in "+-")
    assert f"\n{script}".count(f"\n{before}") == 1, f"the script has no single place for\n{diff}"
    return f"\n{script}".replace(f"\n{before}", f"\n{after}")[1:]


def pattern_of(line):
    """Three dots stand for any text, and a table's columns may have any width."""
    return ".*".join(r"\s+".join(map(re.escape, re.split(" +", part))) for part in line.split("..."))


def test_the_tutorial(tmp_path):
    script, commands = tmp_path / "train.py", 0
    for kind, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", TUTORIAL.read_text()):
        if kind != "console":
            script.write_text(block if kind == "python" else edited(script.read_text(), block))
            continue
        command, *shown = block.removeprefix("$ ").splitlines()
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(shlex.split(command), cwd=tmp_path, env=os.environ | VARIABLES, **options)
        assert bool(done.returncode) == ("Deadlock" in block), done.stdout
        assert [line for line in shown if not re.search(pattern_of(line), done.stdout)] == [], done.stdout
        commands += 1
    page = (tmp_path / "run.html").read_text()
    assert commands == 5 and "reset" in page and "1 rank on 1 host at the end" in page


@pytest.mark.slow
def test_the_script_of_the_guide_to_recovery(tmp_path):
    guide = TUTORIAL.with_name("recovery.md").read_text()
    (tmp_path / "train.py").write_text(re.search(r"(?s)```python\n(.*?)```", guide)[1])
    commands = re.findall(r"(?m)^horovodrun .* train.py.*", guide)
    for command in commands:
        subprocess.run(shlex.split(command), cwd=tmp_path, env=os.environ | VARIABLES, check=True)
    assert len(commands) == 2 and list((tmp_path / "saved-fsdp").glob("checkpoint-*/finished"))
