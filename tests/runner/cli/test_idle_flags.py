"""A flag that had no effect on a job says so, once, at the job's end."""

import inspect
import json
import subprocess

import pytest

import warm_python
from ranks import HOROVODRUN

TUNING = "--detect-nan --autotune --fusion-threshold-mb 1 --timeline-filename trace.json"


@pytest.fixture
def messages(tmp_path):
    def run(flags, script=None, command=("true",)):
        if script:
            (tmp_path / "job.py").write_text(inspect.cleandoc(script))
            command = [*warm_python.command(), "job.py"]
        done = subprocess.run([*HOROVODRUN, *flags.split(), *command], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == (command[0] == "false"), done.stderr
        lines = done.stderr.splitlines()
        return [line.removeprefix("horovodrun: ") for line in lines if line.startswith("horovodrun: ")]

    return run


def test_a_job_whose_ranks_never_report(messages):
    assert messages("-np 2 --no-detect-nan") == []
    assert messages("-np 2 --report --stall-check-warning-time-seconds 5 --detect-nan --max-np 3") == [
        "--report, --detect-nan and --stall-check-warning-time-seconds had no effect, because no rank called "
        "hvd.init() or init_process_group(); --max-np had no effect, because only --min-np or "
        "--host-discovery-script makes a job elastic"
    ]


def test_a_job_that_fails_says_only_that(messages):
    assert messages("-np 1 -H localhost --detect-nan", command=["false"]) == ["rank 0 on localhost exited with code 1"]


def test_a_torch_script_that_makes_no_step(messages):
    script = "import torch.distributed as dist; dist.init_process_group('gloo'); dist.barrier()"
    checkpoints, line = messages(f"-np 2 {TUNING} --checkpoint-dir kept --stall-check-shutdown-time-seconds 99", script)
    assert checkpoints.startswith("--checkpoint-dir kept nothing")
    assert [part.partition(" had no effect")[0] for part in line.split("; ")] == [
        "--detect-nan",
        "--fusion-threshold-mb and --autotune",
        "--timeline-filename",
    ]


def test_a_job_that_uses_its_flags_says_nothing_and_records_its_checkpoint(messages, tmp_path):
    script = """
        import torch, horovod.torch as hvd
        hvd.init()
        model = torch.nn.Linear(2, 1)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model.named_parameters())

        @hvd.elastic.run
        def train(state):
            for _ in range(3):
                optimizer.zero_grad()
                model(torch.rand(4, 2) + hvd.rank()).sum().backward()
                optimizer.step()
            state.commit()

        train(hvd.elastic.TorchState(model, optimizer))
        """
    assert messages(f"-np 2 {TUNING} --checkpoint-dir kept --output-filename logs", script) == []
    record = json.loads((tmp_path / "logs/record.json").read_text())
    (checkpoint,) = (tmp_path / "kept").rglob("checkpoint-*")
    assert [event["text"] for event in record["events"][1:-1]] == [f"wrote {checkpoint}"]
    assert [rank["step"] for rank in record["ranks"]] == [3, 3]
