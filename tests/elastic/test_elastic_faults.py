"""Faults at chosen ranks and steps. Each job's weights must equal one process's on the committed samples."""

import itertools
import sys

import pytest
from elastic_job import HOSTS, ElasticJob, elastic_flags

import warm_python
from ranks import run_script

pytestmark = pytest.mark.timeout(450)  # each replacement imports PyTorch, which is slow on a busy machine

# Buckets are tiny and leave early, so that a kill in backward() finds some in flight.
OVERLAP = {"ROUNDEL_OVERLAP": "always", "HOROVOD_FUSION_THRESHOLD": "128"}


def sizes(steps):
    return [size for size, _ in itertools.groupby(step["size"] for step in steps)]


@pytest.mark.parametrize("transport", ["auto", "gloo"])
def test_kills_in_every_phase(tmp_path, transport):
    faults = [
        {"rank": 0, "at": "backward 2", "step": 4, "size": 3},
        {"rank": 1, "at": "callback"},  # which leaves one rank
        {"rank": 0, "at": "commit", "step": 2, "size": 3},
        {"rank": 1, "at": "renew"},
        {"rank": 2, "at": "backward 1", "step": 3, "size": 3},
        {"rank": 0, "at": "sync"},
        {"rank": 0, "at": "return", "size": 3},
    ]
    variables = OVERLAP | {"ROUNDEL_TRANSPORT": transport}
    loaders = int(transport == "gloo")
    with ElasticJob(tmp_path, HOSTS[:3], variables=variables, faults=faults, loaders=loaders, dips_to=1) as job:
        steps = job.audit()
    assert sizes(steps)[:2] == [3, 1] and 3 in sizes(steps)[2:]
    assert len(list(tmp_path.glob("fault-*"))) == len(faults)
    assert len(job.journal("started")) == 3 + len(faults), "a survivor lost its process"


def test_sharded_state_outlives_a_kill_in_every_phase(tmp_path):
    faults = [
        {"rank": 0, "at": "backward 2", "step": 4, "size": 3},
        {"rank": 1, "at": "commit", "step": 2, "size": 3},
        {"rank": 0, "at": "commit", "step": 4, "size": 3},  # at a later step, or two ranks would be lost at once
        {"rank": 2, "at": "step", "step": 6, "size": 3},
        {"rank": 0, "at": "sync", "size": 3},  # while the replacement arrives
    ]
    with ElasticJob(tmp_path, HOSTS[:3], variables=OVERLAP, faults=faults, is_sharded=True) as job:
        job.audit()
    assert len(list(tmp_path.glob("fault-*"))) == len(faults)


@pytest.mark.parametrize("is_sharded", [False, True], ids=["whole", "sharded"])
def test_hosts_come_and_go_with_no_commit(tmp_path, is_sharded):
    faults = [
        {"rank": 0, "at": "step", "step": 2, "size": 3, "hosts": HOSTS[1:3]},
        {"rank": 0, "at": "step", "step": 2, "size": 2, "hosts": HOSTS[1:4]},
        {"rank": 0, "at": "step", "step": 2, "size": 3, "hosts": HOSTS[4:6]},
    ]
    with ElasticJob(
        tmp_path, HOSTS[:3], least=2, faults=faults, commits=False, has_pair=True, is_sharded=is_sharded
    ) as job:
        steps = job.audit()
    # The last reset may come after the last step.
    assert sizes(steps)[:3] == [3, 2, 3] and job.journal("synced")[-1]["size"] == 2
    assert "going back" not in (tmp_path / "output").read_text()
    for worker in job.journal("started"):
        events = [entry["event"] for entry in job.journal() if entry["pid"] == worker["pid"]]
        assert events == ["started", "synced", *["reset", "synced"] * (len(events) // 2 - 1)]


def test_a_frozen_worker_is_left_behind_and_a_deadlock_ends_the_job(tmp_path, monkeypatch):
    monkeypatch.setattr(warm_python, "command", lambda: [sys.executable])  # a launcher sees only its descendants stop
    body = """
    hvd.init()

    @hvd.elastic.run
    def train(state):
        if hvd.rank() == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        print("training at size", int(hvd.allreduce(torch.ones(1), op=hvd.Sum)), flush=True)
        hvd.allreduce(torch.ones(1), name=f"only on {hvd.rank()}")

    train(hvd.elastic.TorchState())
    """
    flags = [*elastic_flags(tmp_path, HOSTS[:3], least=1), "--blacklist-cooldown-range", "600", "600"]
    code, output = run_script(tmp_path, body, ranks=3, flags=flags)
    assert code == 1 and "froze" in output and output.count("training at size 2") == 2, output
    assert "deadlock" in output.lower() and "only on 1" in output and "reset 2" not in output, output


def test_bugs_are_not_retried(tmp_path):
    body = """
    from horovod.common.exceptions import MismatchError
    hvd.init()
    calls = []

    @hvd.elastic.run
    def train(state, bug):
        calls.append(bug)
        bug()

    state = hvd.elastic.TorchState()
    bugs = {ZeroDivisionError: lambda: 1 / 0, MismatchError: lambda: hvd.allreduce(torch.ones(1 + hvd.rank()))}
    for error, bug in bugs.items():
        try:
            train(state, bug)
        except error:
            print(error.__name__, "after call", len(calls))
    """
    code, output = run_script(tmp_path, body, flags=elastic_flags(tmp_path, HOSTS[:2], least=1))
    assert code == 0, output
    assert output.count("ZeroDivisionError after call 1") == output.count("MismatchError after call 2") == 2


def test_output_ranks_follows_the_new_rank_0(tmp_path):
    body = """
        hvd.init()

        @hvd.elastic.run
        def train(state):
            hvd.barrier()
            if os.environ["ROUNDEL_ELASTIC_WORKER"] == "0":
                os.kill(os.getpid(), signal.SIGKILL)
            hvd.barrier()
            print("from rank", hvd.rank())

        train(hvd.elastic.TorchState(step=0))
    """
    flags = ["--min-np", "2", "-H", "127.0.0.1:1,127.0.0.2:1,127.0.0.3:1", "--output-ranks", "0"]
    code, output = run_script(tmp_path, body, 3, flags)
    assert code == 0 and "[1]<stdout>:from rank 0" in output and "from rank 1" not in output, output
