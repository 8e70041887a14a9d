"""Old pickles of the core's objects still load, and new ones name only public modules."""

import pickle

import cloudpickle
import pytest

import horovod.torch as hvd
from ranks import run_script

# (hvd.global_process_set, hvd.ProcessSet([1, 2]), hvd.Sum), as commit 712801a wrote it.
STORED = (
    b"(chorovod._core.process_sets\n_registered_set\np0\n(Ntp1\nRp2\ng0\n((lp3\nI1\n"
    b"aI2\natp4\nRp5\nchorovod._core.transport.arithmetic\nReduceOp\np6\n(I1\ntp7\nR"
    b"p8\ntp9\n."
)


def check(data):
    everyone, pair, op = pickle.loads(data)
    assert everyone is hvd.global_process_set and type(pair) is hvd.ProcessSet and pair.ranks == [1, 2]
    assert op is hvd.Sum


def test_a_stored_pickle_loads():
    check(STORED)


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_a_new_pickle_names_only_public_modules(pickler):
    data = pickler.dumps((hvd.global_process_set, hvd.ProcessSet([1, 2]), hvd.Sum))
    assert b"_core" not in data
    check(data)


def test_cloudpickle_goes_by_reference_in_a_script_that_imports_only_the_api(tmp_path):
    body = """
        import cloudpickle
        data = cloudpickle.dumps((hvd.ProcessSet, hvd.global_process_set, hvd.Sum, type(hvd.Sum)))
        print(b"cloudpickle" in data, b"_core" in data)
    """
    assert run_script(tmp_path, body, ranks=0) == (0, "False False\n")
