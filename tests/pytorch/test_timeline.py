"""The timeline, the profiler and autotuning."""

import contextlib
import csv
import json
import re
import time

import pytest
import torch
from torch import nn

import horovod.torch as hvd
from horovod._core.engine import tracing
from horovod._settings import Settings
from horovod.torch._gradients.autotune import Autotuner
from ranks import GLOO2, SHM2, on_ranks, run_script


def train(steps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model.named_parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(8)).sum().backward()
        optimizer.step()


@on_ranks(SHM2, GLOO2)
def test_one_trace_holds_every_ranks_waits_copies_and_transfers(tmp_path):
    path = tmp_path / "trace.json"
    hvd.allreduce(torch.ones(1), name="before")
    hvd.barrier()  # one rank's start reaches the other, which must be done with that by then
    hvd.start_timeline(path, mark_cycles=True)
    train(3)
    if hvd.rank() == 0:
        handle = hvd.allreduce_async(torch.ones(2000), name="loss")
    hvd.barrier()
    if hvd.rank() == 1:
        time.sleep(0.3)  # more than the error in lining up the ranks' clocks
        handle = hvd.allreduce_async(torch.ones(2000), name="loss")
    hvd.synchronize(handle)
    hvd.stop_timeline()
    hvd.allreduce(torch.ones(1), name="after")
    events = json.loads(path.read_text())
    for rank in range(2):
        own = [event for event in events if event["pid"] == rank]
        names = {event["name"] for event in own}
        assert {"copying", "transfer", "allreduce.loss", "CYCLE_START"} <= names
        assert not names & {"allreduce.before", "allreduce.after"}
        tensors = {name for event in own if event.get("cat") == "BUCKET" for name in event["args"]["tensors"]}
        assert tensors == {"0.weight", "0.bias", "1.weight", "1.bias"}
    waits = {(e["pid"], e["ph"]): e["ts"] for e in events if e["name"] == "allreduce.loss: waiting for peers"}
    assert waits[0, "b"] < waits[1, "b"] <= waits[0, "e"]
    assert tracing.recorder is None


def ranks_with_a_barrier(path):
    with contextlib.suppress(json.JSONDecodeError):  # read in the middle of a write
        return {event["pid"] for event in json.loads(path.read_text()) if event["name"] == "barrier"}


@on_ranks(SHM2)
def test_one_ranks_call_is_enough_and_a_bad_path_is_refused(tmp_path):
    with pytest.raises(ValueError, match="No such file"):
        hvd.start_timeline(tmp_path / "missing" / "trace.json")
    path = tmp_path / "trace.json"
    if hvd.rank() == 0:
        hvd.start_timeline(path)
    while not hvd.allreduce(torch.tensor(tracing.recorder is not None), op=hvd.Min):
        time.sleep(0.01)
    hvd.barrier()
    hvd.allreduce(torch.ones(1))
    if hvd.rank() == 0:
        hvd.stop_timeline()
    while ranks_with_a_barrier(path) != {0, 1}:
        time.sleep(0.05)
    while tracing.recorder is not None:
        time.sleep(0.01)


@on_ranks(SHM2)
def test_operations_show_in_the_profiler():
    with torch.profiler.profile() as profile:
        train(1)
        hvd.synchronize(hvd.allreduce_async(torch.ones(1), name="loss"))
    assert {"horovod::backward", "horovod::step", "horovod::allreduce.loss"} <= {each.name for each in profile.events()}


STRAGGLER = """
    hvd.init()
    model = torch.nn.Linear(8, 8)
    hvd.broadcast_parameters(model.state_dict(), 0)
    expected = model.bias.detach().clone()
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), model.named_parameters())
    for step in range(40):
        optimizer.zero_grad()
        time.sleep(0.1 * hvd.rank())
        (model(torch.ones(8)).sum() * hvd.rank()).backward()
        optimizer.step()
        assert torch.equal(model.bias, expected.sub_(0.5))
    hvd.barrier()
    time.sleep(1)  # for a heartbeat, which carries the report's figures
    while open("trace.json").read().count('"name": "step"') < 80:
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_job_leaves_its_timeline_report_and_autotune_log(tmp_path):
    flags = "--report --timeline-filename trace.json --autotune --autotune-log-file tune.csv"
    code, output = run_script(tmp_path, STRAGGLER, flags=[*flags.split(), "--autotune-steps-per-sample", "2"])
    assert code == 137 and "The others wait for rank 1" in output, output
    assert re.search(r"rank +host +waiting for data +compute +transfer +waiting", output)
    steps = [event["pid"] for event in json.loads((tmp_path / "trace.json").read_text()) if event["name"] == "step"]
    assert steps.count(0) == steps.count(1) == 40
    rows = list(csv.DictReader((tmp_path / "tune.csv").read_text().splitlines()))
    assert len(rows) == 6 and [row["chosen"] for row in rows].count("1") == 1


@pytest.mark.parametrize(("fixed", "best"), [(None, (2**24, "always")), (2**21, (2**21, "always"))])
def test_the_tuner_keeps_the_quickest_and_what_the_user_set(fixed, best):
    tuner = Autotuner(Settings(autotune=True, bucket_bytes=fixed), keeps_log=False)
    while tuner.is_running:
        assert fixed in (None, tuner.choice.bucket_bytes)
        tuner.observe(1.0 if tuner.choice == best else 2.0)
    assert tuner.choice == best


def test_a_restart_adds_to_the_timeline(tmp_path):
    body = """
        hvd.init()
        attempt = int(os.environ["ROUNDEL_RESTART_COUNT"])
        hvd.allreduce(torch.ones(1), name=f"attempt {attempt}")
        hvd.shutdown()
        sys.exit(1 - attempt)
    """
    flags = ["--max-restarts", "1", "--no-spares", "--timeline-filename", "trace.json"]
    code, output = run_script(tmp_path, body, flags=flags)
    events = json.dumps(json.loads((tmp_path / "trace.json").read_text()))
    assert code == 0 and "attempt 0" in events and "attempt 1" in events, output
