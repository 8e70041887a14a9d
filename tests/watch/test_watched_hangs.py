"""Hangs and failures of scripts that run on PyTorch's own back ends."""

import re
import subprocess
import sys

import pytest
from plain_jobs import line_of, run_plain

from ranks import HOROVODRUN

LIMITS = "--stall-check-warning-time-seconds 1 --stall-check-shutdown-time-seconds 3"
STRAY_BARRIER = """
    dist.init_process_group("gloo")
    model = DDP(net())
    def stray(step, rows):
        if (step, dist.get_rank()) == (5, 0):
            dist.barrier()  # only on rank 0
    train(model, torch.optim.SGD(model.parameters(), 0.1), 9, before_step=stray)
"""
# The launcher's output is not a file here, so a rank waits for as long as a warning may take.
PAUSE = "time.sleep(4)"


def assert_names_the_stray_barrier(folder, code, output):
    assert code and "in different calls, which cannot match" in output, output
    assert re.search(rf"0 +\S+ +waits in barrier +{line_of(folder, 'only on rank 0')} +5", output), output
    assert re.search(rf"1 +\S+ +waits in all_reduce +{line_of(folder, '# the pass')} +5", output), output


def test_ranks_in_different_calls_are_named_by_line(tmp_path):
    assert_names_the_stray_barrier(tmp_path, *run_plain(tmp_path, STRAY_BARRIER, LIMITS, is_cold=True))


def test_one_import_does_the_same_under_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python", "--standalone"]
    limits = {"HOROVOD_STALL_CHECK_TIME_SECONDS": "1", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "3"}
    body = f"\n    import horovod.watch{STRAY_BARRIER}"
    assert_names_the_stray_barrier(tmp_path, *run_plain(tmp_path, body, launcher=torchrun, **limits))


def test_a_late_member_of_a_subgroup_is_named(tmp_path):
    body = """
        dist.init_process_group("gloo")
        group = dist.new_group([1, 2])
        if dist.get_rank() == 1:
            dist.all_reduce(torch.ones(1), group=group)
        time.sleep(100)
    """
    code, output = run_plain(tmp_path, body, LIMITS, ranks=3)
    assert code and re.search(r"ank 1 has waited \d+ s for rank 2 in all_reduce", output), output
    assert "of process group [1, 2]" in output


@pytest.mark.parametrize("first", ["dist.init_process_group('gloo')", "import horovod.torch as hvd; hvd.init()"])
def test_a_job_whose_ranks_all_hang_in_their_loaders_is_reported(tmp_path, first):
    body = f"""
        {first}
        class Rows(torch.utils.data.IterableDataset):
            def __iter__(self):
                {PAUSE}
                yield 1
        list(torch.utils.data.DataLoader(Rows()))
    """
    code, output = run_plain(tmp_path, body, LIMITS)
    assert code == 0 and "no rank has finished a step or a collective" in output, output
    assert re.search(rf"waits for data +{line_of(tmp_path, PAUSE)}", output), output


def test_a_rank_that_never_reaches_init_process_group_is_named(tmp_path):
    body = f"""
        if os.environ["RANK"] == "1":
            {PAUSE}
        dist.init_process_group("gloo")
    """
    code, output = run_plain(tmp_path, body, LIMITS)
    assert code == 0 and "is in init_process_group()" in output and "has not joined the job yet" in output, output


def test_a_killed_rank_is_blamed_and_not_the_one_that_gloo_then_fails(tmp_path):
    body = """
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
    """
    code, output = run_plain(tmp_path, body)
    assert code == 137 and re.search("horovodrun: rank 1 .*SIGKILL", output), output


def test_watching_changes_no_bit_and_one_flag_turns_it_off(tmp_path):
    body = """
        dist.init_process_group("gloo")
        model = DDP(net())
        train(model, torch.optim.Adam(model.parameters(), 0.1), 60)
        print([weight.sum().item() for weight in model.parameters()], torch.rand(1).item())
        print("watched" if "horovod._core" in sys.modules else "alone")
        sys.stdout.flush()
        os.execvp("sleep", ["sleep", "2"])  # A script that does not use Roundel may leave as it likes.
    """
    results = [run_plain(tmp_path, body, f"--output-ranks 0 {flag}", is_cold=True) for flag in ("", "--no-watch")]
    assert results[0][0] == 0 and "watched" in results[0][1], results
    assert results[1] == (0, results[0][1].replace("watched", "alone"))


@pytest.mark.parametrize("first", ["torch.distributed", "horovod.torch", "horovod.watch", "horovod.common.elastic"])
def test_a_script_is_watched_whatever_it_imports_first(first):
    script = f"import {first}, torch.distributed as dist; dist.init_process_group('gloo'); dist.barrier()\n"
    script += "from horovod._core import timer; assert timer.completed == 1"
    subprocess.run([*HOROVODRUN, "-np", "2", sys.executable, "-c", script], check=True)


def test_groups_may_be_made_again_beside_horovods_api(tmp_path):
    body = """
        import horovod.torch as hvd
        for turn in range(2):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/{turn}", rank=int(os.environ["RANK"]), world_size=2)
            dist.barrier()
            hvd.init()
            assert hvd.allreduce(torch.ones(1)) == 1
            hvd.shutdown()
            time.sleep(2 * dist.get_rank())
            dist.barrier()
            dist.destroy_process_group()
    """
    assert run_plain(tmp_path, body) == (0, "")


@pytest.mark.gpu(count=2)
def test_a_hang_on_nccl_is_named(tmp_path):
    body = """
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        model = DDP(net().cuda())
        def stop(step, rows):
            if (step, dist.get_rank()) == (3, 1):
                time.sleep(100)
        train(model, torch.optim.SGD(model.parameters(), 0.1), 4, before_step=stop)
        torch.cuda.synchronize()
    """
    code, output = run_plain(tmp_path, body, "--stall-check-shutdown-time-seconds 8", is_cold=True)
    assert code and re.search(r"ank 0 has waited \d+ s for rank 1 in the GPU's part of all_reduce", output), output
    assert re.search(rf"1 +\S+ +runs +{line_of(tmp_path, 'time.sleep(100)')} +3", output), output


@pytest.mark.gpu(count=2)
def test_the_checks_never_wait_for_the_gpu(tmp_path):
    body = """
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        model, rows = DDP(net().cuda()), torch.randn(21, 4, 8).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, batch in enumerate(rows):
            torch.cuda.set_sync_debug_mode("error" if step > 2 else "default")
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        dist.destroy_process_group()
    """
    code, output = run_plain(tmp_path, body, is_cold=True)
    assert code == 0 and "every rank computes the same gradients" in output, output


def test_a_reduce_scatter_is_a_wait_only_until_it_has_returned(tmp_path):
    body = """
        from torch.distributed._functional_collectives import reduce_scatter_tensor

        dist.init_process_group("gloo")
        dist.reduce_scatter_tensor(torch.empty(1), torch.ones(2))
        time.sleep(5)
        reduce_scatter_tensor(torch.ones(2), "sum", 0, dist.group.WORLD).item()  # This one waits in C++.
        time.sleep(5)
        print("went on")
        if dist.get_rank() == 1:
            dist.reduce_scatter_tensor(torch.empty(1), torch.ones(2))
        time.sleep(100)
    """
    code, output = run_plain(tmp_path, body, LIMITS)
    assert code and output.count("went on") == 2, output
    assert re.search(r"ank 1 has waited \d+ s for rank 0 in reduce_scatter", output), output
