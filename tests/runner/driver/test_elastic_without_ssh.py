"""Elastic jobs whose hosts connect by themselves."""

import signal
from pathlib import Path

import fake_jobs
from fake_jobs import FAKE_WORKER, HOROVODRUN, KILL, generation, published, run_in_worker

import namespaces
import warm_python
from namespaces import NEAR
from waiting import wait_until

launch, cluster = fake_jobs.launch, namespaces.cluster
MEET = ["--min-np", "1", "--coordinator", f"{NEAR}:29400"]


def finish(launcher):
    output = launcher.communicate(timeout=40)[0]
    return launcher.returncode, output


def test_hosts_arrive_late_leave_and_come_back(launch, cluster):
    command = [*HOROVODRUN, "-np", "1", "--max-np", "2", *MEET, *FAKE_WORKER]
    leader = cluster.start(cluster.near, command)
    assert generation(0) == [0]
    code, output = finish(cluster.start(cluster.far, [*HOROVODRUN, "-np", "2", *MEET, *FAKE_WORKER]))
    assert code == 1 and "-np 1" in output, output

    far = cluster.start(cluster.far, command)
    assert published("generation1") == [[0, "near"], [1, "far"]]
    far.send_signal(signal.SIGTERM)
    assert generation(2) == [0] and finish(far)[0] == 0

    far = cluster.start(cluster.far, command)
    assert generation(3) == [0, 2]
    run_in_worker(2, KILL)  # This blacklists the host, which must not outlast its return.
    assert generation(4) == [0]
    far.kill()

    far = cluster.start(cluster.far, command)
    assert generation(5) == [0, 3]
    spare = cluster.start(cluster.far, command)
    assert "joined" in spare.stdout.readline()
    far.kill()
    wait_until(lambda: any(Path(f"generation{at}").exists() and generation(at) == [0, 4] for at in (6, 7)))
    Path("finish").touch()
    assert [finish(each)[0] for each in (leader, spare)] == [0, 0]


def test_real_workers_train_across_joined_hosts(cluster):
    (cluster.folder / "job.py").write_text("""
import torch, horovod.torch as hvd
hvd.init()

@hvd.elastic.run
def train(state):
    while hvd.allreduce(torch.ones(100_000), op=hvd.Sum)[0] < 4:
        open("training", "w").close()
        state.commit()
    print("size", hvd.size(), "with", hvd.local_size(), "here")

train(hvd.elastic.TorchState())
""")
    command = [*HOROVODRUN, "-np", "2", "--num-hosts", "1", *MEET, *warm_python.command(), "job.py"]
    leader = cluster.start(cluster.near, command)
    wait_until((cluster.folder / "training").exists)
    far = cluster.start(cluster.far, command)
    code, output = finish(leader)
    assert code == 0 and output.count("size 4 with 2 here") == 4 and finish(far)[0] == 0, output
