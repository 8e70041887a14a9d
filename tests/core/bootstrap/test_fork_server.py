"""A data loader's process that comes from a fork server, as on Python 3.14."""

import pytest

from ranks import run_script

PRELOADED = """
import horovod.torch as hvd
hvd.init()
def place():
    return hvd.rank(), hvd.size()
"""
LAZY = """
def place():
    import horovod.torch as hvd
    hvd.init()
    return hvd.rank(), hvd.size()
"""
WITHOUT_INIT = """
import horovod.torch as hvd
def place():
    return (hvd.rank(), hvd.size()) if hvd.is_initialized() else None
"""
OWN_JOB = """
import os, torch, horovod.torch as hvd
def place():
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1")
    del os.environ["ROUNDEL_COORDINATOR"], os.environ["HOROVOD_RANK"], os.environ["HOROVOD_SIZE"]
    hvd.init()
    return hvd.size(), hvd.allreduce(torch.ones(1), op=hvd.Sum).item()
"""
# The guard keeps a child from running the job again, as it imports the script.
START = """
import multiprocessing, multiprocessing.forkserver
sys.path.insert(0, os.getcwd())
def place_in_child(method="forkserver"):
    import rows
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.apply(rows.place)
if __name__ == "__main__":
"""


def run(folder, module, body):
    (folder / "rows.py").write_text(module)
    code, output = run_script(folder, START + body, HOROVOD_START_TIMEOUT="30")
    assert code == 0 and "a job of its own" not in output, output


def test_a_server_that_has_called_init_follows_the_workers_rank(tmp_path):
    body = """
    multiprocessing.set_forkserver_preload(["rows"])
    hvd.init()
    assert place_in_child() == (hvd.rank(), 2)
    hvd.shutdown()
    hvd.init(comm=[1, 0])
    assert place_in_child() == (hvd.rank(), 2) == (1 - int(os.environ["RANK"]), 2)
    """
    run(tmp_path, PRELOADED, body)


def test_a_server_that_is_older_than_init(tmp_path):
    body = """
    multiprocessing.forkserver.ensure_running()
    hvd.init()
    assert place_in_child() == (hvd.rank(), 2)
    """
    run(tmp_path, LAZY, body)


@pytest.mark.parametrize("preloaded", [[], ["rows"]], ids=["imported by the child", "imported by the server"])
def test_a_child_has_the_rank_without_init_for_as_long_as_the_worker_does(tmp_path, preloaded):
    body = f"""
    multiprocessing.set_forkserver_preload({preloaded})
    hvd.init()
    assert place_in_child() == (hvd.rank(), 2)
    hvd.shutdown()
    assert place_in_child() is None
    """
    run(tmp_path, WITHOUT_INIT, body)


def test_a_spawned_child_has_the_rank_without_init(tmp_path):
    body = """
    hvd.init()
    assert place_in_child("spawn") == (hvd.rank(), 2)
    """
    run(tmp_path, WITHOUT_INIT, body)


def test_a_child_can_still_become_a_worker_of_another_job(tmp_path):
    body = """
    hvd.init()
    assert place_in_child() == (1, 1.0)
    """
    run(tmp_path, OWN_JOB, body)
