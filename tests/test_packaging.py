"""Roundel as a user receives it: the wheel, an install outside the checkout, and the demo."""

import importlib.metadata
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

CHECKOUT = Path(__file__).resolve().parents[1]
HOROVODRUN = Path(sysconfig.get_path("scripts"), "horovodrun")

TWO_RANK_JOB = """
import sys

assert "horovod._startup" in sys.modules and "torch" not in sys.modules

import torch

import horovod.torch as hvd

assert hvd.__file__.startswith(sys.prefix), hvd.__file__
hvd.init()
total = hvd.allreduce(torch.tensor([1.0, 10.0]) * (hvd.rank() + 1), op=hvd.Sum)
print(f"rank {hvd.rank()} of {hvd.size()} has {total.tolist()}")
hvd.init_process_group()
torch.distributed.all_gather_object([None, None], hvd.rank())
"""


def run(*command, cwd, succeeds=True, **variables):
    """Run a command that cannot see the checkout through PYTHONPATH or git's variables, and return its output."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHONPATH", "GIT_"))}
    result = subprocess.run(
        command, cwd=cwd, env=inherited | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert (result.returncode == 0) == succeeds, result.stdout
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree, uncommitted changes included."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).split("\0"):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        run("git", *identity, *arguments, cwd=folder, GIT_CONFIG_GLOBAL=os.devnull)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built by way of the source distribution, which must therefore be complete too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, cwd=repository)
    (path,) = folder.glob("*.whl")
    return path


def required_by(distribution, extras, found):
    """Add to `found` what pip would install with this distribution, and return it."""
    for needed in map(Requirement, distribution.requires or []):
        is_wanted = not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ["", *extras])
        if is_wanted and (key := (needed.name, *needed.extras)) not in found:
            found[key] = importlib.metadata.distribution(needed.name)
            required_by(found[key], needed.extras, found)
    return found


def install(requirement, folder):
    """Install into a new environment, and return its folder of commands. It borrows only what Roundel requires."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    # Python does not read the .pth files in a folder added this way, so an editable Roundel stays out of reach.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()) + "\n")
    python = folder / "bin" / "python"
    assert "No module named 'horovod'" in run(python, "-c", "import horovod", cwd=folder, succeeds=False)
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--ignore-installed"]
    run(python, "-m", "pip", "install", *options, requirement, cwd=folder)
    (packages / "borrowed.pth").unlink()
    (roundel,) = importlib.metadata.distributions(name="roundel", path=[str(packages)])
    required = required_by(roundel, [], {}).values()
    entries = {file.parts[0]: each.locate_file(file.parts[0]) for each in required for file in each.files}
    for name in entries.keys() - {"..", "__pycache__"}:
        (packages / name).symlink_to(entries[name])
    return python.parent


def test_wheel_is_pure_python_and_typed(wheel):
    assert re.fullmatch(r"roundel-[^-]+-py3-none-any\.whl", wheel.name)
    with zipfile.ZipFile(wheel) as archive:
        files = [name for name in archive.namelist() if ".dist-info/" not in name]
    assert [name for name in files if not name.startswith("horovod/")] == ["roundel.pth"]
    assert [name for name in files if not name.endswith(".py")] == ["horovod/py.typed", "roundel.pth"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_copy_runs_two_ranks(source, wheel, repository, tmp_path):
    commands = install(wheel if source == "wheel" else f"git+{repository.as_uri()}", tmp_path / "environment")
    (tmp_path / "job.py").write_text(TWO_RANK_JOB)
    output = run(commands / "horovodrun", "-np", "2", commands / "python", "job.py", cwd=tmp_path)
    assert sorted(output.splitlines()) == [f"[{rank}]<stdout>:rank {rank} of 2 has [3.0, 30.0]" for rank in (0, 1)]
    assert run(commands / "python", "-c", "import sys; print('horovod' in sys.modules)", cwd=tmp_path) == "False\n"


@pytest.mark.parametrize(
    "record", ["horovod-0.28.1.dist-info", "horovod-0.19.5-py3.10.egg-info", "Horovod.egg-info", "horovod.egg-link"]
)
@pytest.mark.parametrize(
    "command", [(sys.executable, "-c", "import horovod"), (HOROVODRUN, "--help")], ids=["import", "horovodrun"]
)
def test_original_horovod_is_refused(command, record, tmp_path):
    (tmp_path / record).mkdir()
    output = run(*command, cwd=CHECKOUT, succeeds=False, PYTHONPATH=str(tmp_path))
    assert f"original Horovod distribution, found at {tmp_path / record}" in output
    assert "pip uninstall horovod roundel" in output
    assert "not on PyPI" in output


def test_similar_names_are_not_the_original_horovod(tmp_path):
    for name in ["horovod_tools-1.0.dist-info", "not_horovod-1.0.dist-info", "horovod-0.28.1", "horovod.log"]:
        (tmp_path / name).mkdir()
    output = run(sys.executable, "-c", "import horovod; print(horovod.__version__)", cwd=tmp_path)
    assert output == "0.29.0\n"


def test_import_loads_nothing_heavy(tmp_path):
    script = "import sys; before = set(sys.modules); import horovod; print(*set(sys.modules) - before)"
    loaded = set(run(sys.executable, "-c", script, cwd=tmp_path).split())
    assert "horovod" in loaded
    assert "importlib.metadata" not in loaded
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"horovod"}


def test_demo_reaches_95_percent(tmp_path):
    output = run(HOROVODRUN, "-np", "2", sys.executable, CHECKOUT / "examples" / "digits.py", cwd=tmp_path)
    scores = re.findall(r"held-out accuracy: ([\d.]+)% \(\d+ of 360, 2 ranks\)", output)
    assert len(scores) == 1, output
    assert float(scores[0]) >= 95
    assert "training: 100%" in output
