"""How jobs end whose GPUs wait in a call of a roundel group."""

import inspect
import re

import pytest
from groups import needs_the_back_end

from ranks import run_script

pytestmark = [needs_the_back_end, pytest.mark.gpu]

START = """
import datetime
import torch.distributed as dist
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
dist.init_process_group("roundel", timeout=datetime.timedelta(seconds=float(os.environ.get("TIMEOUT", 600))))
rank, tensor = dist.get_rank(), torch.ones(4, device="cuda")
dist.all_reduce(tensor)
torch.cuda.synchronize()
"""
FIRST_LINE = 4 + START.count("\n")  # of a test's own part of job.py
STALL_FLAGS = ["--stall-check-warning-time-seconds", "2", "--stall-check-shutdown-time-seconds", "4"]


def run_on_gpus(folder, body, **options):
    return run_script(folder, START.lstrip() + "\n" + inspect.cleandoc(body), timeout=120, **options)


def test_a_rank_that_never_makes_the_call_is_named_with_its_line(tmp_path):
    body = """
    if rank == 1:
        time.sleep(100)
    dist.all_reduce(tensor)
    tensor.tolist()
    """
    code, output = run_on_gpus(tmp_path, body, flags=STALL_FLAGS)
    assert code and re.search(rf"rank 0 .* the GPU's part of all_reduce +job.py:{FIRST_LINE + 2}", output), output
    assert re.search(rf"rank 1 .* job.py:{FIRST_LINE + 1}", output) and "for rank 1" in output, output


def test_the_timeout_covers_a_late_gpu_and_comes_with_the_table(tmp_path):
    body = """
    torch.cuda._sleep(int(2e9 * 60 * rank))
    dist.all_reduce(tensor)
    print("read", tensor.tolist())
    """
    code, output = run_on_gpus(tmp_path, body, TIMEOUT="6")
    assert code and "read" not in output.split() and "The group's timeout is 6 s" in output, output
    assert re.search(r"rank 1 .* its own GPU's kernels, queued before all_reduce", output), output


def test_a_rank_that_has_left_without_the_call_ends_the_job(tmp_path):
    body = """
    if rank == 0:
        dist.all_reduce(tensor)
        print("read", tensor.tolist())
    """
    code, output = run_on_gpus(tmp_path, body)
    assert code and "read" not in output.split() and "left the job without making the call" in output, output


def test_calls_of_two_groups_in_opposite_orders_are_both_named(tmp_path):
    body = """
    groups = [dist.group.WORLD, dist.new_group()]
    dist.all_reduce(tensor, group=groups[1])
    dist.all_reduce(tensor, group=groups[rank])
    tensor.tolist()
    dist.all_reduce(tensor, group=groups[1 - rank])
    """
    code, output = run_on_gpus(tmp_path, body, flags=STALL_FLAGS)
    for rank, group in enumerate(["", r" of process group \[0, 1\]"]):
        assert code and re.search(rf"rank {rank} .* all_reduce{group} +job.py:{FIRST_LINE + 2}", output), output


def test_a_sound_job_is_silent_and_has_a_report(tmp_path):
    body = """
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).cuda())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(5):
        model(tensor).sum().backward()
        optimizer.step()
    dist.destroy_process_group()
    """
    assert run_on_gpus(tmp_path, body) == (0, "")
    code, output = run_on_gpus(tmp_path, body, flags=["--report"])
    assert code == 0 and "Time in a step" in output and "This is host time" in output, output
