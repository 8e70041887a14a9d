"""Two hosts, with ssh and without."""

import json
import signal
import sys
from pathlib import Path

import pytest

import namespaces
import warm_python
from namespaces import FAR, NEAR, SSH_PORT
from ranks import HOROVODRUN
from waiting import wait_until

cluster = namespaces.cluster
BOTH = ["-np", "2", "-H", f"{NEAR}:1,{FAR}:1"]
MEET = ["--coordinator", f"{NEAR}:29400", "--num-hosts", "2"]
REPORT = "import json, os, sys; json.dump([dict(os.environ), sys.argv[1:]], open(os.environ['RANK'], 'w'))"
WAIT = ["sh", "-c", "touch up$RANK; sleep 100"]


def over_ssh(cluster, *words, **options):
    return cluster.start(cluster.near, [*HOROVODRUN, *cluster.ssh_flags, *words], **options)


def finish(launcher):
    output = launcher.communicate(timeout=40)[0]
    return launcher.returncode, output


def reports(cluster, size):
    return [json.loads((cluster.folder / str(rank)).read_text()) for rank in range(size)]


def await_workers(cluster):
    wait_until(lambda: len(list(cluster.folder.glob("up?"))) == 2)


def test_arguments_and_environment_cross_ssh_untouched(cluster):
    words = ["a b", "$HOME", "'; x", ""]
    assert finish(over_ssh(cluster, *BOTH, sys.executable, "-c", REPORT, *words, MINE="a 'b'\n")) == (0, "")
    for name, (variables, arguments) in zip((NEAR, FAR), reports(cluster, 2), strict=True):
        assert (arguments, variables["MINE"], variables["HOROVOD_HOSTNAME"]) == (words, "a 'b'\n", name)
        assert variables["ROUNDEL_COORDINATOR"].startswith(f"{NEAR}:")
        assert variables["MASTER_ADDR"] == NEAR


def test_the_choice_of_gpus_stays_on_the_launchers_host(cluster):
    chosen = {"CUDA_VISIBLE_DEVICES": "7", "ROCR_VISIBLE_DEVICES": "7"}
    assert finish(over_ssh(cluster, *BOTH, sys.executable, "-c", REPORT, **chosen)) == (0, "")
    (near, _), (far, _) = reports(cluster, 2)
    assert chosen.items() <= near.items() and not chosen.keys() & far.keys()


def test_a_launcher_with_no_network_offers_loopback(cluster):
    cluster.near.shell("ip link delete wire; ip link delete docker0")
    command = [*HOROVODRUN, *cluster.ssh_flags, "-np", "1", "-H", "alias", sys.executable, "-c", REPORT]
    (cluster.folder / "known_hosts").write_text(
        f"[127.0.0.1]:{SSH_PORT} {(cluster.folder / 'host_key.pub').read_text()}"
    )
    ssh = cluster.folder / "bin/ssh"
    ssh.write_text(ssh.read_text().replace("-F none", "-F none -o HostName=127.0.0.1"))
    cluster.near.shell(f"{namespaces.SSHD} -f {cluster.folder}/sshd_config")
    wait_until(lambda: SSH_PORT in cluster.near.shell("ss -ltn"))
    assert finish(cluster.start(cluster.near, command)) == (0, "")
    ((variables, _),) = reports(cluster, 1)
    assert "SSH_CONNECTION" in variables and variables["ROUNDEL_COORDINATOR"].startswith("127.0.0.1:")


def test_a_rank_on_another_host_cannot_choose_the_launchers_timeline_file(cluster):
    (precious := cluster.private / "trace.json").write_text("precious")  # The far host sees another folder there.
    program = f"import horovod.torch as hvd; hvd.init(); hvd.start_timeline('{precious}'); hvd.barrier()"
    code, output = finish(over_ssh(cluster, "-np", "1", "-H", FAR, sys.executable, "-c", program))
    (substitute,) = cluster.folder.glob("timeline-*.json")
    assert code == 0 and f"the timeline is in {substitute}" in output, output
    assert precious.read_text() == "precious" and "barrier" in substitute.read_text()


def test_an_interface_chooses_among_networks(cluster):
    cluster.connect("fast", "10.83.0.1", "10.83.0.2")
    flags = ["-np", "2", "-H", f"{FAR},{NEAR}", "--network-interface", "none0,fast"]
    assert finish(over_ssh(cluster, *flags, sys.executable, "-c", REPORT)) == (0, "")
    for variables, _ in reports(cluster, 2):
        assert (variables["MASTER_ADDR"], variables["HOROVOD_GLOO_IFACE"]) == ("10.83.0.2", "none0,fast")


GLOO_SCRIPT = """
import ctypes, os, torch, torch.distributed as dist
from horovod._settings import Settings
os.environ.update(eval(os.environ["CHOICE"]))
dist.init_process_group("gloo")
dist.all_reduce(total := torch.ones(1))
getenv = ctypes.CDLL(None).getenv
getenv.restype = ctypes.c_char_p
print(total.item(), getenv(b"GLOO_SOCKET_IFNAME").decode(), Settings.from_environment().torch_interfaces)
dist.destroy_process_group()
"""


@pytest.mark.parametrize(("choice", "seen"), [({}, "wire None"), ({"GLOO_SOCKET_IFNAME": "fast"}, "fast fast")])
def test_gloo_takes_the_jobs_network_where_a_hosts_name_leads_nowhere(cluster, choice, seen):
    cluster.connect("fast", "10.83.0.1", "10.83.0.2")
    (cluster.folder / "job.py").write_text(GLOO_SCRIPT)
    code, output = finish(over_ssh(cluster, *BOTH, *warm_python.command(), "job.py", CHOICE=repr(choice)))
    assert code == 0 and output.count(f"<stdout>:2.0 {seen}\n") == 2, output


def test_gloo_takes_the_chosen_network_though_a_hosts_name_leads_to_another(cluster):
    cluster.connect("fast", "10.83.0.1", "10.83.0.2")
    naming = "import os, socket; socket.gethostname = lambda: os.environ['HOROVOD_HOSTNAME']"
    (cluster.folder / "job.py").write_text(naming + GLOO_SCRIPT)
    flags = [*BOTH, "--network-interface", "fast"]
    code, output = finish(over_ssh(cluster, *flags, *warm_python.command(), "job.py", CHOICE="{}"))
    assert code == 0 and output.count("<stdout>:2.0 fast None\n") == 2, output


def test_another_address_is_found_when_the_first_leads_to_a_bridge(cluster):
    flags = [*BOTH, "--network-interface", "docker0"]
    assert finish(over_ssh(cluster, *flags, sys.executable, "-c", REPORT)) == (0, "")
    assert reports(cluster, 2)[1][0]["ROUNDEL_COORDINATOR"].startswith(f"{NEAR}:")


def test_a_function_reduces_across_hosts(cluster):
    script = f"""
import horovod
def work():
    import socket, torch, horovod.torch as hvd
    hvd.init()
    return socket.gethostname(), hvd.allreduce(torch.ones(5000), op=hvd.Sum).unique().item()
print(horovod.run(work, np=2, hosts="{FAR}:1,{NEAR}:1", ssh_port={SSH_PORT}, ssh_identity_file="user_key"))
"""
    code, output = finish(cluster.start(cluster.near, [sys.executable, "-c", script]))
    assert code == 0 and "[('far', 2.0), ('near', 2.0)]" in output, output


def other_version(cluster):
    record = cluster.folder / "site/roundel-9.9.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: roundel\nVersion: 9.9\n")
    (cluster.folder / "profile").write_text(f"export PYTHONPATH={record.parent}\n")


def no_roundel(cluster):
    (cluster.folder / "site/horovod").mkdir(parents=True)
    (cluster.folder / "site/horovod/__init__.py").touch()
    (cluster.folder / "profile").write_text(f"export PYTHONPATH={cluster.folder}/site\n")


FAULTS = {
    "refused": (lambda c: None, ["-p", "2223"], ["Connection refused", "-p"]),
    "unreachable": (lambda c: c.near.shell(f"ip route add unreachable {FAR}"), [], ["ssh said", "firewall"]),
    "unknown key": (lambda c: (c.folder / "known_hosts").unlink(), [], ["verification failed", "fingerprint"]),
    "no login": (lambda c: (c.folder / "user_key.pub").unlink(), [], ["Permission denied", "ssh-copy-id"]),
    "no python": (lambda c: c.far.shell(f"mount -t tmpfs none {Path(sys.executable).parent}"), [], ["did not start"]),
    "no roundel": (no_roundel, [], ["cannot import Roundel"]),
    "other version": (other_version, [], ["Roundel 9.9"]),
    "no script": (lambda c: None, [], ["private/job.py does not exist"]),
    "slow login": (lambda c: (c.folder / "profile").write_text("sleep 60\n"), ["--start-timeout", "2"], ["timed out"]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_host_is_named_with_the_cause(cluster, fault):
    cause, flags, words = FAULTS[fault]
    cause(cluster)
    (cluster.private / "job.py").touch()
    code, output = finish(over_ssh(cluster, *BOTH, *flags, sys.executable, "private/job.py"))
    assert code == 1
    assert all(word in output for word in [FAR, *words]) and "Traceback" not in output, output


def test_an_interface_that_one_host_lacks(cluster):
    cluster.near.shell("ip link add only0 type bridge; ip addr add 10.84.0.1/24 dev only0; ip link set only0 up")
    code, output = finish(over_ssh(cluster, "-np", "1", "-H", FAR, "--network-interface", "only0", "true"))
    assert code == 1 and f"{FAR}: no network interface 'only0'" in output and "wire" in output, output


def test_a_pulled_cable_ends_a_noisy_job_on_both_sides(cluster):
    idle = set(cluster.far.pids())
    noisy = 'touch up$RANK; [ $RANK = 0 ] && sleep 100; until [ -e pulled ]; do sleep 0.1; done; yes "$PATH"'
    launcher = over_ssh(cluster, *BOTH, "sh", "-c", f"echo $$ >pid$RANK; {noisy}")
    await_workers(cluster)
    worker = int((cluster.folder / "pid1").read_text())
    assert worker in set(cluster.far.pids()) - idle
    cluster.far.shell("ip link set wire down")
    (cluster.folder / "pulled").touch()
    code, output = finish(launcher)
    assert code == 1 and f"{FAR}: no word from it" in output
    wait_until(lambda: worker not in cluster.far.pids())


def test_one_host_listens_only_on_loopback_and_the_secret_is_on_no_command_line(cluster):
    # No `touch`, which could end between the listing of the processes and the reading of their command lines.
    command = ["sh", "-c", "echo $ROUNDEL_SECRET >secret; : >up$RANK; sleep 100"]
    over_ssh(cluster, "-np", "2", "-H", f"{NEAR}:1,localhost:1", *command)
    await_workers(cluster)
    assert [line.split()[3].split(":")[0] for line in cluster.near.shell("ss -ltnH").splitlines()] == ["127.0.0.1"]
    secret = (cluster.folder / "secret").read_bytes().strip()
    assert not any(secret in Path(f"/proc/{pid}/cmdline").read_bytes() for pid in cluster.near.pids())


def test_without_ssh_hosts_start_in_any_order_and_keep_their_own_command(cluster):
    command = [*HOROVODRUN, "-np", "3", *MEET, sys.executable, "-c", REPORT]
    far = cluster.start(cluster.far, [*command, "second"], MINE="far")
    assert "waiting for the coordinator" in far.stdout.readline()
    assert finish(cluster.start(cluster.near, [*command, "first"], MINE="near")) == (0, "")
    assert finish(far)[0] == 0
    seen = [(each["HOROVOD_HOSTNAME"], each["MINE"], *words) for each, words in reports(cluster, 3)]
    assert seen == [("near", "near", "first")] * 2 + [("far", "far", "second")]
    assert {each["ROUNDEL_SECRET"] for each, _ in reports(cluster, 3)} == {cluster.environment["ROUNDEL_SECRET"]}


def test_without_ssh_a_wrong_host_is_turned_away_and_a_signal_ends_all(cluster):
    near = cluster.start(cluster.near, [*HOROVODRUN, "-np", "2", *MEET, "--host-rank", "0", *WAIT])
    for size, variables, words in [("2", {"ROUNDEL_SECRET": "x" * 16}, "same secret"), ("4", {}, "-np 2")]:
        code, output = finish(cluster.start(cluster.far, [*HOROVODRUN, "-np", size, *MEET, *WAIT], **variables))
        assert code == 1 and words in output
    far = cluster.start(cluster.far, [*HOROVODRUN, "-np", "2", *MEET, "--host-rank", "1", *WAIT])
    await_workers(cluster)
    far.send_signal(signal.SIGTERM)
    for code, output in map(finish, (near, far)):
        assert code == 143 and "stopped by SIGTERM" in output


def test_without_ssh_a_timeout_names_the_absent(cluster):
    flags = ["-np", "2", *MEET, "--host-rank", "0", "--start-timeout", "5"]
    code, output = finish(cluster.start(cluster.near, [*HOROVODRUN, *flags, "true"]))
    assert code == 1 and "near answered, and 1 more did not (host rank 1)" in output
