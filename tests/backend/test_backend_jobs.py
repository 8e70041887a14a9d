"""How jobs on the roundel back end start, end and are diagnosed."""

import inspect
import json
import re
import subprocess
import sys

import pytest
from groups import needs_the_back_end

import warm_python
from namespaces import FAR, NEAR, cluster  # noqa: F401
from ranks import run_script

pytestmark = needs_the_back_end

DDP = """
import torch.distributed as dist
dist.init_process_group("roundel")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4), **globals().get("options", {}))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def step():
    model(torch.ones(4)).sum().backward()
    optimizer.step()
"""


def run_ddp(folder, body, **options):
    return run_script(folder, DDP + inspect.cleandoc(body), **options)


def test_a_ddp_rank_with_one_more_batch_gets_the_table_and_the_fix(tmp_path):
    code, output = run_ddp(
        tmp_path,
        """
        for _ in range(3 + rank):
            step()
        dist.barrier()
        """,
    )
    assert code and re.search(r"rank 0 .* waits in unnamed barrier number 0 +job.py:\d+ +3", output), output
    assert re.search(r"rank 1 .* waits in unnamed allreduce number \d+ +job.py:10 +3", output), output
    assert "Every rank of a process group must make the same calls" in output


def test_a_deadlock_across_groups_messages_and_both_apis_is_found(tmp_path):
    code, output = run_script(
        tmp_path,
        """
        import torch.distributed as dist
        dist.init_process_group("roundel")
        assert not hvd.is_initialized()
        hvd.init()
        group = dist.new_group([0, 1])
        [
            lambda: dist.barrier(group),
            lambda: dist.send(torch.ones(1), 2, tag=4),
            lambda: hvd.recv(torch.ones(1)),
            hvd.barrier,
        ][hvd.rank()]()
        """,
        ranks=4,
    )
    rows = ["barrier number 0 of process group [0, 1]", "send to rank 2 with tag 4", "recv from any rank with tag 0"]
    assert code and "Deadlock: ranks 0-3" in output and all(row in output for row in rows), output


def test_a_lost_rank_is_named_even_where_ddp_waits_in_cpp(tmp_path):
    body = "if rank:\n    os.kill(os.getpid(), signal.SIGKILL)\nstep()"
    code, output = run_script(tmp_path, "options = {'static_graph': True}" + DDP + body)
    assert code and "rank 1" in output and "SIGKILL" in output and "SIGSEGV" not in output, output


def test_the_report_the_timeline_and_the_status_cover_a_ddp_script(tmp_path):
    code, output = run_ddp(
        tmp_path,
        r"""
        import re, subprocess
        for _ in range(7):
            step()
        status, deadline = "", time.monotonic() + 60
        while rank == 0 and not re.search(r" 7 .*waits in unnamed barrier", status) and time.monotonic() < deadline:
            status = subprocess.getoutput(f"{sys.executable} -m horovod.runner --status")
        print(status)
        dist.barrier()
        dist.destroy_process_group()
        """,
        flags=["--report", "--timeline-filename", "trace.json"],
        ROUNDEL_STATUS_DIR=str(tmp_path),
    )
    assert code == 0 and re.search(r"1 +\S+ +7 .*waits in unnamed barrier number 0 at job.py", output), output
    assert re.search(r"waiting for data +compute +transfer", output), output
    events = json.loads((tmp_path / "trace.json").read_text())
    assert {event["pid"] for event in events if event.get("cat") == "ALLREDUCE"} == {0, 1}


def test_either_api_may_start_first_and_end_first(tmp_path):
    code, output = run_script(
        tmp_path,
        """
        import torch.distributed as dist
        def total():
            dist.all_reduce(tensor := torch.ones(1))
            return tensor.item()
        hvd.init()
        dist.init_process_group("roundel")
        hvd.shutdown()
        assert total() == 2 and not hvd.is_initialized()
        hvd.init()
        dist.destroy_process_group()
        assert hvd.allreduce(torch.ones(1), op=hvd.Sum).item() == 2
        hvd.init_process_group()
        assert total() == 2
        if not (child := os.fork()):
            try:
                total()
            except RuntimeError as error:
                print(error)
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0 and total() == 2
        hvd.shutdown()
        assert not dist.is_initialized()
        """,
    )
    assert code == 0 and "a forked process cannot use its parent's process group" in output, output


SPAWNED = """
import torch.distributed as dist
def main(rank):
    store = dist.FileStore("store", -1)
    for options in ({"init_method": "file://" + os.path.abspath("file")}, {"store": store}, {"store": store}):
        dist.init_process_group("roundel", rank=rank, world_size=3, **options)
        dist.all_reduce(total := torch.tensor([rank]))
        assert total.item() == 3
        dist.destroy_process_group()
    dist.init_process_group("gloo", rank=rank, world_size=3, store=dist.FileStore("gloo", 3))
    whole, pair = dist.new_group(backend="roundel"), dist.new_group([1, 2], backend="roundel")
    if rank:
        time.sleep(0.5)  # Rank 0, which runs the coordinator, is then on its way out.
        (dist.send if rank == 1 else dist.recv)(total := torch.tensor([rank]), 3 - rank, whole)
        dist.all_reduce(total, group=pair)
        print(f"total {total.item()}")
torch.multiprocessing.start_processes(main, nprocs=3, start_method="fork")
"""


@pytest.mark.parametrize("launched", [0, 1], ids=["python", "horovodrun"])
def test_processes_that_the_script_starts_meet_through_any_store(tmp_path, launched):
    code, output = run_script(tmp_path, SPAWNED, ranks=launched)
    assert code == 0 and output.count("total 2") == 2, output


def test_a_rank_that_never_arrives_is_named(tmp_path):
    body = """
    import datetime, torch.distributed as dist
    timeout = datetime.timedelta(seconds=0.2)
    dist.init_process_group("roundel", rank=0, world_size=3, store=dist.HashStore(), timeout=timeout)
    """
    code, output = run_script(tmp_path, body, ranks=0)
    assert code and "timed out after 0.2 s: ranks 1, 2 of the group did not arrive" in output, output


ON_TWO_HOSTS = f"""
import sys, torch, torch.distributed as dist, horovod.torch as hvd
dist.init_process_group("roundel", "tcp://{NEAR}:29411", rank=(rank := int(sys.argv[1])), world_size=3)
dist.all_reduce(total := torch.ones(300_000))
if rank:
    (dist.send if rank == 1 else dist.recv)(total.mul_(rank), 3 - rank)
hvd.init()
print("found", total.unique().item(), hvd.rank(), hvd.local_size())
"""


def test_two_hosts_with_only_an_address(cluster, tmp_path):  # noqa: F811
    (script := tmp_path / "job.py").write_text(ON_TWO_HOSTS)
    commands = [
        [*host.prefix(), *warm_python.command(), script, str(rank)]
        for rank, host in enumerate([cluster.near, cluster.near, cluster.far])
    ]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    # Some releases of Gloo print a line for each connection.
    found = [rank.communicate(timeout=100)[0].strip().split("\n")[-1] for rank in ranks]
    assert found == ["found 3.0 0 2", "found 3.0 1 2", "found 3.0 2 1"]


@pytest.mark.slow
def test_torchrun_finds_it_by_name(tmp_path):
    from torch.distributed import Backend

    has_entry_points = hasattr(Backend, "_ensure_backend_registered")
    (script := tmp_path / "job.py").write_text(
        ("" if has_entry_points else "import horovod.torch\n")
        + "import torch, torch.distributed as dist\ndist.init_process_group('roundel')\n"
        + "dist.all_reduce(total := torch.ones(1))\nprint('total', total.item())\n"
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    assert subprocess.check_output([*launcher, "--nproc-per-node=2", script], text=True).count("2.0") == 2


def test_an_elastic_job_gets_a_new_default_group_at_each_reset(tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.1:1\n127.0.0.2:1\n")
    (discover := tmp_path / "discover").write_text("#!/bin/sh\ncat hosts\n")
    discover.chmod(0o700)
    code, output = run_script(
        tmp_path,
        """
        import torch.distributed as dist
        hvd.init_process_group()
        assert dist.get_rank() == hvd.rank()

        @hvd.elastic.run
        def train(state):
            while len(state.sizes) < 3:
                if state.sizes == [2] and hvd.size() == 2 and hvd.rank() == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
                dist.all_reduce(size := torch.ones(1))
                assert (size.item(), dist.get_rank()) == (hvd.size(), hvd.rank())
                if state.sizes[-1:] != [hvd.size()]:
                    state.sizes.append(hvd.size())
                state.commit()
                time.sleep(0.01)
            print("sizes", state.sizes)

        train(hvd.elastic.TorchState(sizes=[]))
        """,
        flags=["--min-np", "1", "--host-discovery-script", discover, "--blacklist-cooldown-range", "1", "1"],
    )
    assert code == 0 and output.count("sizes [2, 1, 2]") == 2, output


def test_many_groups_leave_most_of_a_small_shared_memory_free(tmp_path):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs root, to mount a small /dev/shm")
    body = """
        import shutil
        torch.distributed.init_process_group("roundel")
        for group in [torch.distributed.new_group([0, 1]) for _ in range(24)]:
            torch.distributed.all_reduce(ones := torch.ones(2**18), group=group)
            assert ones.eq(2).all()
        assert shutil.disk_usage("/dev/shm").free > 40 * 2**20
    """
    prefix = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64m small /dev/shm && exec "$@"', "sh"]
    assert run_script(tmp_path, body, prefix=prefix) == (0, "")
