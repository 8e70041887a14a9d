"""What holds whether or not the extras are installed."""

import importlib
import subprocess
import sys

import pytest

import horovod.spark

LIBRARIES = (
    "tensorflow keras tf_keras jax lightning pytorch_lightning torchmetrics ignite ray pyspark accelerate transformers"
)


def python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)


def test_horovod_torch_imports_no_other_framework():
    script = f"import sys, horovod.torch; print([name for name in {LIBRARIES.split()} if name in sys.modules])"
    assert python(script).stdout == "[]\n"


@pytest.mark.parametrize(
    ("extra", "use"),
    [
        ("tensorflow", "import horovod.tensorflow"),
        ("keras", "import horovod.keras"),
        ("lightning", "import horovod.lightning"),
        ("ray", "import horovod.ray"),
        ("spark", "import horovod.spark; horovod.spark.run(print)"),
    ],
)
def test_a_missing_extra_names_the_install_command(extra, use):
    hide = f"""
import sys
from importlib.machinery import PathFinder
class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        return None if name in {LIBRARIES.split()} else super().find_spec(name, *rest)
sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
"""
    assert f'-m pip install ".[{extra}]"' in python(hide + use).stderr


@pytest.mark.parametrize("part", ["keras", "torch", "lightning", "common.store"])
def test_spark_estimators_say_what_to_use(part):
    with pytest.raises(ImportError, match=r"Estimators, which are not supported.*horovod\.spark\.run"):
        importlib.import_module(f"horovod.spark.{part}")


def test_mxnet_says_what_to_use():
    with pytest.raises(ImportError, match=r"not supported.*horovod\.torch"):
        importlib.import_module("horovod.mxnet")


def test_elastic_spark_says_what_to_use():
    with pytest.raises(NotImplementedError, match=r"not supported.*horovod\.spark\.run"):
        horovod.spark.run_elastic(print, num_proc=2)
