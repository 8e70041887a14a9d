"""What holds whether or not the extras are installed."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

from horovod._missing_modules import ADVICE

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
        ("spark", "import horovod.spark.torch"),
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


@pytest.mark.parametrize(
    ("module", "advice"),
    [
        ("mxnet", "horovod.torch"),
        ("runner.common.util.env", "HOROVOD_RANK"),
        ("runner.elastic.discovery", "host-discovery-script"),
        ("spark.common.util", "fit_on_parquet"),
        ("spark.tensorflow.compute_worker", "tf.data"),
    ],
)
def test_a_module_that_is_missing_says_what_to_use(module, advice):
    with pytest.raises(ImportError, match=f"not supported by Roundel.*{advice}"):
        importlib.import_module(f"horovod.{module}")


def test_the_migration_page_lists_every_missing_module():
    page = (Path(__file__).parents[1] / "docs" / "migration.md").read_text()
    assert [module for module in ADVICE if f"`{module.removeprefix('horovod.')}`" not in page] == []
