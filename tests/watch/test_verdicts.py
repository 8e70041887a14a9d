"""The verdict of `horovodrun --report` on real jobs. Their faults are long sleeps, which no load can outweigh."""

import inspect
import re

import pytest
from plain_jobs import HEADER, run_plain

import namespaces
import warm_python
from ranks import HOROVODRUN

cluster = namespaces.cluster

JOB = """
    rank = int(os.environ["RANK"])
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return {steps}
        def __getitem__(self, index):
            time.sleep({loading}[rank])
            return torch.randn({width}, generator=torch.Generator().manual_seed(index))
    torch.manual_seed(0)
    model = nn.Linear({width}, {width})
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if {uses_horovod}:
        import horovod.torch as hvd
        hvd.init()
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    else:
        dist.init_process_group("gloo")
        model = DDP(model)
    rows = Rows()
    sampler = torch.utils.data.DistributedSampler(range(2 * len(rows)), 2, rank)
    for batch in torch.utils.data.DataLoader(rows, sampler=sampler):
        optimizer.zero_grad()
        time.sleep({computing}[rank])
        model(batch).square().mean().backward()
        optimizer.step()
    hvd.shutdown() if {uses_horovod} else dist.destroy_process_group()
"""


def job(uses_horovod=False, loading=(0, 0), computing=(0.02, 0.02), steps=18, width=8):
    return JOB.format(uses_horovod=uses_horovod, loading=loading, computing=computing, steps=steps, width=width)


def milliseconds(output, rank):
    """A rank's data, computing, transfer and waiting."""
    row = re.search(rf"(?m)^horovodrun: +{rank} .* ms .*$", output)[0]
    return [float(number.replace(",", "")) for number in re.findall(r"(\S+) ms", row)]


@pytest.mark.parametrize("uses_horovod", [False, True], ids=["DDP", "Horovod"])
@pytest.mark.parametrize(
    ("fault", "column", "cause"),
    [({"loading": (0, 0.25)}, 0, "data loader"), ({"computing": (0.02, 0.27)}, 1, "computing")],
    ids=["slow loader", "slow rank"],
)
def test_a_straggler_is_named_with_its_cause(tmp_path, uses_horovod, fault, column, cause):
    code, output = run_plain(tmp_path, job(uses_horovod, **fault), "--report")
    assert code == 0 and re.search(rf"The others wait for rank 1 on \S+, whose {cause} takes", output), output
    quick, slow = milliseconds(output, 0), milliseconds(output, 1)
    assert slow[column] >= 250 and max(quick) == quick[3], output
    assert "link" not in output and "every rank" not in output, output


def test_loaders_that_are_all_slow_are_not_a_straggler(tmp_path):
    code, output = run_plain(tmp_path, job(loading=(0.2, 0.2), steps=6), "--report")
    assert code == 0 and "The data loaders are slow on every rank" in output and "others wait" not in output, output


def test_a_sound_job_has_no_culprit(tmp_path):
    code, output = run_plain(tmp_path, job(computing=(0.4, 0.4), steps=14), "--report")
    assert code == 0 and "Nothing holds the job up" in output, output


def test_a_slow_link_is_named(cluster):
    for host in cluster.near, cluster.far:  # A step's 1 MB takes 0.4 s.
        host.shell("tc qdisc add dev wire root tbf rate 20mbit burst 32kb latency 200ms")
    (cluster.folder / "job.py").write_text(HEADER + inspect.cleandoc(job(steps=8, width=500)))
    hosts = ["-np", "2", "-H", f"localhost:1,{namespaces.FAR}:1", *cluster.ssh_flags]
    command = [*HOROVODRUN, *hosts, "--report", *warm_python.command(), "job.py"]
    launcher = cluster.start(cluster.near, command)
    output = launcher.communicate(timeout=200)[0]
    assert launcher.returncode == 0 and "The link between the hosts limits the job" in output, output
    assert "ddp_hook()" in output and "others wait" not in output, output
    assert all(max(parts := milliseconds(output, rank)) == parts[2] for rank in range(2)), output


@pytest.mark.slow
def test_a_rank_that_keeps_a_tensor_from_each_step_is_reported(tmp_path):
    body = """
        dist.init_process_group("gloo")
        model, kept = DDP(net()), []
        def keep(step, rows):
            time.sleep(0.1)
            kept.append(torch.ones(2**17 * dist.get_rank()))
        train(model, torch.optim.SGD(model.parameters(), 0.01), 240, before_step=keep)
        dist.destroy_process_group()
    """
    code, output = run_plain(tmp_path, body, "--report")
    assert code == 0 and "Host memory grows steadily on rank 1," in output and "also grows" not in output, output
