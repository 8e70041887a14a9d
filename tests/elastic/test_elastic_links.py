"""Workers that are alive but cannot connect, and workers that exit with code 0 in the middle of training."""

import inspect
import shutil

import pytest

import namespaces
import warm_python
from namespaces import FAR, NEAR
from ranks import HOROVODRUN, run_script
from waiting import wait_until

cluster = namespaces.cluster
TRAINING = """
    import os, time, torch, horovod.torch as hvd
    hvd.init()

    @hvd.elastic.run
    def train(state):
        while not hvd.broadcast_object(os.path.exists("finish")):
            size = int(hvd.allreduce(torch.ones(100_000), op=hvd.Sum)[0])
            open(f"size{size}", "w").close()
            state.commit()
            time.sleep(0.01)
        print("finished on", os.environ["HOROVOD_HOSTNAME"])

    train(hvd.elastic.TorchState())
"""


class FirewalledJob:
    """An elastic job whose firewall can part the workers of the two hosts, and still let the launcher hear both."""

    def __init__(self, cluster, hosts, *flags):
        if not shutil.which("nft"):
            pytest.skip("needs nft")
        self.cluster, self.folder = cluster, cluster.folder
        (self.folder / "job.py").write_text(inspect.cleandoc(TRAINING))
        self.list_hosts(*hosts)
        # The workers talk over a second network, and the launcher keeps to the first.
        cluster.connect("fast", "10.83.0.1", "10.83.0.2")
        flags = ["-np", len(hosts), "--min-np", 1, "--host-discovery-script", "cat hosts", *cluster.ssh_flags, *flags]
        self.command = [*HOROVODRUN, *flags, "env", "HOROVOD_GLOO_IFACE=fast", *warm_python.command(), "job.py"]

    def start(self):
        self.launcher = self.cluster.start(self.cluster.near, self.command)

    def list_hosts(self, *hosts):
        (self.folder / "draft").write_text("\n".join(hosts))
        (self.folder / "draft").replace(self.folder / "hosts")

    def block(self, rule):
        chain = "add chain inet wall in { type filter hook input priority 0 ; }"
        self.cluster.near.shell(f"nft 'add table inet wall; {chain}; add rule inet wall in iifname fast {rule}'")

    def await_size(self, size):
        (mark := self.folder / f"size{size}").unlink(missing_ok=True)
        wait_until(lambda: mark.exists() or self.launcher.poll() is not None, seconds=60)

    def finish(self):
        (self.folder / "finish").touch()
        output = self.launcher.communicate(timeout=60)[0]
        assert self.launcher.returncode == 0 and "Traceback" not in output, output
        return output


def test_newcomers_behind_a_firewall_are_dropped_and_not_the_lone_holder(cluster):
    job = FirewalledJob(cluster, [NEAR], "--stall-check-shutdown-time-seconds", 2)
    job.block("meta l4proto tcp reject with tcp reset")
    job.start()
    job.await_size(1)
    job.list_hosts(NEAR, f"{FAR}:2")
    lines = []
    while "at size 1" not in "".join(lines) and (line := job.launcher.stdout.readline()):
        lines.append(line)
    output = "".join(lines) + job.finish()
    assert output.count(f"on {FAR} was dropped") == 2 and "Connection refused" in output, output
    assert f"finished on {NEAR}" in output and "stall limit" not in output, output


def test_a_link_that_is_cut_between_workers_costs_the_younger(cluster):
    job = FirewalledJob(cluster, [NEAR, FAR])
    job.start()
    job.await_size(2)
    job.block("drop")
    job.await_size(1)
    output = job.finish()
    assert f"rank 1 on {FAR} was dropped" in output and "timed out" in output, output
    assert f"finished on {NEAR}" in output, output


@pytest.mark.parametrize(("rank", "spare"), [(0, 4), (1, 7)])
def test_a_worker_with_too_few_descriptors_is_dropped(tmp_path, rank, spare):
    body = f"""
    import resource
    if os.environ["HOROVOD_RANK"] == "{rank}":
        most = len(os.listdir("/proc/self/fd")) + {spare}
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    hvd.init()
    print("size", int(hvd.allreduce(torch.ones(100_000), op=hvd.Sum)[0]))
    """
    code, output = run_script(tmp_path, body, flags=["--min-np", "1"], timeout=60, ROUNDEL_TRANSPORT="gloo")
    assert code == 0 and "open files" in output and output.count("size 1\n") == 2, output


LEAVING = """
    hvd.init()

    @hvd.elastic.run
    def train(state):
        while state.steps < 10:
            if state.steps == 5 and {who} and not os.path.exists(f"left{{hvd.rank()}}"):
                open(f"left{{hvd.rank()}}", "w").close()
                {how}(0)
            assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == 2
            state.steps += 1
            state.commit()

    train(hvd.elastic.TorchState(steps=0))
    print("finished")
"""


@pytest.mark.parametrize(
    ("who", "how", "finishers"),
    [("hvd.rank() == 0", "sys.exit", 2), ("hvd.rank()", "os._exit", 2), (True, "sys.exit", 0)],
)
def test_a_clean_exit_is_a_loss_unless_all_ranks_make_it(tmp_path, who, how, finishers):
    flags = ["--min-np", "2", "--blacklist-cooldown-range", "0.1", "0.1"]
    code, output = run_script(tmp_path, LEAVING.format(who=who, how=how), flags=flags, timeout=60)
    assert code == 0 and output.count("finished") == finishers, output
    assert ("exited with code 0 in the middle of training" in output) == bool(finishers), output


def test_a_clean_exit_that_leaves_too_few_fails_the_job(tmp_path):
    body = LEAVING.format(who="hvd.rank()", how="sys.exit")
    code, output = run_script(tmp_path, body, flags=["--min-np", "2"], timeout=60)
    assert code == 1 and "no more can come" in output and "AssertionError" not in output, output
