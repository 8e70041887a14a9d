"""Jobs that start in an odd place, or end badly."""

import os
import subprocess

import pytest

from ranks import run_script

SUM = """
    hvd.init()
    for _ in range(2):
        total = hvd.allreduce(torch.ones(300_001), op=hvd.Sum)
        print("total", total.unique().tolist(), "of", hvd.size(), hvd.local_size(), hvd.cross_size())
        hvd.shutdown()
        hvd.init()
"""


def test_plain_python_is_a_job_of_one(tmp_path):
    body = """
        hvd.init()
        weight = torch.nn.Parameter(torch.ones(2))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1.0))
        weight.sum().backward()
        optimizer.step()
        handle = hvd.allgather_async(weight)
        print(hvd.rank(), hvd.size(), hvd.join(), hvd.synchronize(handle).tolist(), hvd.broadcast_object("x"))
    """
    assert run_script(tmp_path, body, ranks=0) == (0, "0 1 0 [0.0, 0.0] x\n")


def test_more_ranks_than_cores_and_nothing_left_in_shared_memory(tmp_path):
    body = f"{SUM}\n    print('job', os.environ['ROUNDEL_JOB'])"
    code, output = run_script(tmp_path, body, ranks=5, prefix=["taskset", "-c", str(min(os.sched_getaffinity(0)))])
    assert code == 0 and output.count("total [5.0] of 5 5 1") == 10, output
    assert not [name for name in os.listdir("/dev/shm") if output.split()[-1] in name]


@pytest.mark.parametrize("options", ["size=64k", "nr_inodes=2", "ro"])
def test_without_room_in_shared_memory_gloo_takes_over_with_one_warning(tmp_path, options):
    prefix = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o {options} tmpfs /dev/shm && exec "$@"', "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs root, to mount a small /dev/shm")
    code, output = run_script(tmp_path, SUM, prefix=prefix)
    assert code == 0 and output.count("total [2.0] of 2 2 1") == 4, output
    assert output.count("falls back to Gloo") == 1, output


@pytest.mark.parametrize("transport", ["auto", "gloo"])
def test_a_peer_that_dies_is_an_error(tmp_path, transport):
    body = """
        hvd.init()
        hvd.barrier()
        if hvd.rank() == 1:
            os._exit(0)  # a code that gives the launcher no reason to end the others
        for _ in range(2):
            try:
                hvd.allreduce(torch.ones(1), name="orphan")
            except hvd.HorovodInternalError as error:
                print(error)
    """
    _, output = run_script(tmp_path, body, ROUNDEL_TRANSPORT=transport)
    assert output.count("allreduce 'orphan' failed: rank 1 ") == 2, output


def test_a_peer_that_never_calls_init_is_an_error(tmp_path):
    code, output = run_script(tmp_path, "if os.environ['HOROVOD_RANK'] == '0': hvd.init()")
    assert code == 1 and "cannot complete: rank 1 " in output, output


def test_a_bad_setting_is_named(tmp_path):
    code, output = run_script(tmp_path, "hvd.init()", ranks=0, ROUNDEL_TRANSPORT="pigeon")
    assert code == 1 and "ROUNDEL_TRANSPORT is 'pigeon'; set it to auto or gloo" in output


def test_a_workers_children_leave_its_rank_alone(tmp_path):
    (tmp_path / "child.py").write_text(
        "import horovod.torch as hvd, torch\nhvd.init()\n"
        "print('alone', hvd.size(), hvd.allreduce(torch.ones(1)).item())\n"
    )
    body = """
        import multiprocessing, subprocess
        hvd.init()

        def load():
            try:
                hvd.barrier()
            except ValueError as error:
                print("loader of rank", hvd.rank(), "of", hvd.size(), error)

        if __name__ == "__main__":
            if hvd.rank() == 0:
                subprocess.run([sys.executable, "child.py"], check=True)
            else:
                (loader := multiprocessing.get_context("spawn").Process(target=load)).start()
                loader.join()
            print("total", hvd.allreduce(torch.ones(1), op=hvd.Sum).item())
    """
    code, output = run_script(tmp_path, body)
    assert code == 0 and output.count("total 2.0") == 2 and "loader of rank 1 of 2" in output, output
    assert "alone 1 1.0" in output and "rank 0 started this process" in output, output
