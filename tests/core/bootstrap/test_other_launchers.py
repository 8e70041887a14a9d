"""Jobs that torchrun, mpirun and srun start, and ranks that are given only a launcher's variables."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import small_cluster
from hypothesis import given
from hypothesis import strategies as st
from small_cluster import FIRST_ADDRESS, require

from horovod._control.placement import place
from horovod._core.bootstrap.connect_info import ConnectInfo
from horovod._core.bootstrap.embedded_coordinator import EmbeddedCoordinator, close_coordinators
from horovod._core.bootstrap.launchers import detect, first_node
from horovod._core.bootstrap.membership import meet, number_hosts
from horovod._core.bootstrap.private_files import PrivateFile
from horovod._settings import Settings
from horovod.torch._backend.process_group import IS_SUPPORTED
from ranks import HOROVODRUN
from waiting import wait_until

RANK = [sys.executable, str(Path(__file__).with_name("launched_rank.py"))]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--monitor-interval=0.1"]
MPIRUN = {
    "openmpi": ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"],
    "mpich": ["mpirun.mpich"],
}
TWO_ON_ONE = [[0, 2, 0, 2], [1, 2, 1, 2]]
ONE_ON_EACH = [[0, 2, 0, 1], [1, 2, 0, 1]]


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tempfile.TemporaryDirectory() as short:  # Open MPI puts sockets there
        for variable, value in {"TMPDIR": short, "HOME": tmp_path, "HOROVOD_START_TIMEOUT": 60}.items():
            monkeypatch.setenv(variable, str(value))
        yield


@pytest.fixture(scope="module")
def hosts():
    with small_cluster.two_hosts() as prefixes:
        yield prefixes


def env(**variables):
    return ["env", *(f"{name}={value}" for name, value in variables.items())]


def by_hand(rank, size=2, **variables):
    variables.setdefault("LOCAL_WORLD_SIZE", "" if "MASTER_ADDR" in variables else size)
    return env(**{"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500} | variables)


@contextlib.contextmanager
def started(command):
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def run(*commands):
    """Run the commands side by side, and return the exit code and output of each."""
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(started(command)) for command in commands]
        outputs = [process.communicate(timeout=100)[0] for process in processes]
        return [(process.returncode, output) for process, output in zip(processes, outputs, strict=True)]


def published():
    return [path for folder in ("TMPDIR", "HOME") for path in Path(os.environ[folder]).glob(".roundel-*-" + "?" * 24)]


def check(places, *commands, on_one_host=False, leftovers=0):
    results = run(*commands)
    output = "".join(text for _, text in results)
    assert not any(code for code, _ in results), output
    reports = [json.loads(line) for line in re.findall("REPORT (.*)", output)]
    assert sorted(report["place"] for report in reports) == places, output
    for report in reports:
        assert report["exported"] == report["place"]
        assert report["total"] == sum(range(report["place"][1] + 1))
        assert not on_one_host or set(report["listens"]) <= {"127.0.0.1"}
    assert len(published()) <= leftovers


def test_torchrun_on_one_host_with_a_restart():
    launcher = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1"]
    # The dead rank's secret stays. PyTorch 2.4 restarts on another port, so its connect_info is not replaced either.
    check(TWO_ON_ONE, [*launcher, *RANK, "die_once", "again"], on_one_host=True, leftovers=2)


@pytest.mark.slow
def test_torchrun_on_two_hosts_with_a_restart(hosts):
    launcher = [*TORCHRUN, "--nnodes=2", f"--master-addr={FIRST_ADDRESS}", "--max-restarts=1"]
    nodes = [[*enter, *launcher, f"--node-rank={at}", *RANK, "die_once"] for at, enter in enumerate(hosts)]
    check(ONE_ON_EACH, *nodes, leftovers=2)


@pytest.mark.parametrize("steps", [("own_group", "init"), ("again", "init", "own_group")], ids=["before", "after"])
def test_master_port_is_shared_with_the_users_process_group(hosts, steps):
    variables = {"MASTER_ADDR": FIRST_ADDRESS, "LOCAL_RANK": 0, "GLOO_SOCKET_IFNAME": "wire"}
    check(ONE_ON_EACH, *([*enter, *by_hand(at, **variables), *RANK, *steps] for at, enter in enumerate(hosts)))


@pytest.mark.parametrize("sign", ["KUBERNETES_SERVICE_HOST", "ROUNDEL_SECRET"])
def test_a_loopback_job_has_other_hosts_only_if_its_launcher_says_so(monkeypatch, sign):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost", sign: "set"}.items():
        monkeypatch.setenv(name, value)
    assert detect().on_one_host
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    assert not detect().on_one_host


def test_the_first_node_of_torchrun_names_itself_by_loopback(hosts):
    nodes = [
        [*enter, *TORCHRUN, "--nnodes=2", f"--node-rank={at}", f"--master-addr={master}", *RANK]
        for at, (enter, master) in enumerate(zip(hosts, ["127.0.0.1", FIRST_ADDRESS], strict=True))
    ]
    check(ONE_ON_EACH, *nodes)


def with_own_folders(name):
    """The command prefix for a rank that shares no folder with rank 0."""
    os.mkdir(folder := os.path.abspath(name))
    return ["env", "-C", folder, f"HOME={folder}", f"TMPDIR={folder}"]


def three_ranks_of_which_the_last_shares_no_folder(hosts, how, **variables):
    places = [(hosts[0], 0), (hosts[0], 1), ([*hosts[1], *with_own_folders("far")], 0)]
    for rank, (enter, local_rank) in enumerate(places):
        if how == "srun":
            step = env(SLURM_JOB_ID=7, SLURM_STEP_ID=0, SLURM_STEP_NUM_TASKS=3, SLURM_STEP_NODELIST="10.79.0.[1-2]")
            own = [*step, *env(SLURM_PROCID=rank, SLURM_LOCALID=local_rank)]
        else:
            own = by_hand(rank, 3, MASTER_ADDR=FIRST_ADDRESS, LOCAL_RANK=local_rank)
        yield [*enter, *own, *env(**variables), *RANK, *(["roundel_group"] if how == "back end" else [])]


WAYS = ["variables", "srun", pytest.param("back end", marks=pytest.mark.skipif(not IS_SUPPORTED, reason="old PyTorch"))]


@pytest.mark.parametrize("how", WAYS)
def test_without_a_private_way_for_the_secret_every_rank_gives_the_fix(hosts, how):
    for code, output in run(*three_ranks_of_which_the_last_shares_no_folder(hosts, how)):
        assert code and "rank 2 has no private way" in output and "export ROUNDEL_SECRET=" in output, output
    assert not published()


def test_hosts_that_share_no_folder_meet_with_a_given_secret(hosts):
    ranks = three_ranks_of_which_the_last_shares_no_folder(hosts, "variables", ROUNDEL_SECRET="swordfish")
    check([[0, 3, 0, 2], [1, 3, 1, 2], [2, 3, 0, 1]], *ranks)


@pytest.mark.skipif(not IS_SUPPORTED, reason="old PyTorch")
def test_a_group_on_one_host_meets_though_each_rank_has_its_own_tmpdir(hosts):
    for rank in range(2):
        os.mkdir(f"tmp{rank}")
    ranks = [
        [
            *hosts[0],
            *by_hand(rank, LOCAL_RANK=rank, TMPDIR=os.path.abspath(f"tmp{rank}")),
            *RANK,
            "roundel_group",
            "init",
        ]
        for rank in range(2)
    ]
    check(TWO_ON_ONE, *ranks)
    assert not list(Path("tmp0").glob(".roundel-*"))


@pytest.mark.parametrize(
    "text", ["", "[", "[" * 10**5, "{}", '[["a"], 1, "job", null]', '[[1], 1, "job", true, true]'], ids=len
)
def test_a_foreign_text_on_a_board_counts_as_none(text):
    own = ConnectInfo(["a"], 1, "job", True, False)
    assert ConnectInfo.parse(json.dumps(own)) == own
    with pytest.raises(LookupError, match="not from this version"):
        ConnectInfo.parse(text)


def test_a_rank_is_refused_if_the_published_address_was_changed(monkeypatch):
    monkeypatch.setenv("ROUNDEL_SECRET", "x" * 16)
    coordinator = EmbeddedCoordinator(True, True, [])
    try:
        assert ConnectInfo.parse(json.dumps(coordinator.connect_info)).find_credentials(1) == coordinator.credentials
        with pytest.raises(ValueError, match="different secret"):
            coordinator.connect_info._replace(addresses=["localhost"]).find_credentials(1)
    finally:
        close_coordinators()


def test_master_port_gives_no_secret_away_and_is_no_store(hosts):
    ask = f"""if True:
        import socket, sys
        with socket.create_connection(("{FIRST_ADDRESS}", 29500)) as caller:
            caller.sendall(b"anything else?")
            sys.stdout.write(caller.makefile().read())
    """
    with started([*hosts[0], *by_hand(0, MASTER_ADDR=FIRST_ADDRESS), *RANK]) as first:
        wait_until(lambda: b":29500" in subprocess.check_output([*hosts[0], "ss", "-ltn"]), seconds=200)
        ((code, reply),) = run([*hosts[1], sys.executable, "-c", ask])
        (secret,) = {path.read_text() for path in published()}
        assert {path.stat().st_mode & 0o777 for path in published()} == {0o600}
        assert not code and reply.count("\n") == 1 and FIRST_ADDRESS in reply and secret not in reply
        ((code, output),) = run([*hosts[1], *by_hand(1, MASTER_ADDR=FIRST_ADDRESS), *RANK])
        assert not code and not first.wait(60), output
    assert not published()


def test_a_file_that_others_can_read_is_not_trusted():
    file = PrivateFile([os.environ["TMPDIR"]], "key")
    file.write("text")
    assert file.read() == "text"
    os.chmod(file.paths[0], 0o644)
    assert file.read() is None


def test_mvapich_variables_on_one_host():
    job = {"MV2_COMM_WORLD_SIZE": 2, "MV2_COMM_WORLD_LOCAL_SIZE": 2}
    ranks = [[*env(MV2_COMM_WORLD_RANK=rank, MV2_COMM_WORLD_LOCAL_RANK=rank, **job), *RANK] for rank in range(2)]
    check(TWO_ON_ONE, *ranks, on_one_host=True)


@pytest.mark.slow
@pytest.mark.parametrize("secret", ["", "a secret"], ids=["file", "port"])
def test_srun_variables_on_two_hosts_find_the_route(hosts, secret):
    step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 3, "SLURM_STEP_NUM_NODES": 2}
    # Rank 0's name leads to loopback on its own host, as on Debian.
    tasks = [(hosts[0], 0, "127.0.1.[1-2]"), (hosts[1], 0, "10.79.0.[1-2]"), (hosts[0], 1, "127.0.1.[1-2]")]
    common = [*env(ROUNDEL_SECRET=secret, ROUNDEL_TRANSPORT="gloo", **step), *RANK]
    commands = [
        [*enter, *env(SLURM_PROCID=rank, SLURM_LOCALID=local_rank, SLURM_STEP_NODELIST=nodes), *common]
        for rank, (enter, local_rank, nodes) in enumerate(tasks)
    ]
    check([[0, 3, 0, 2], [1, 3, 0, 1], [2, 3, 1, 2]], *commands)


def test_srun_and_a_launcher_inside_it(hosts):
    with small_cluster.slurm(hosts[0]) as cluster:
        check(TWO_ON_ONE, [*cluster, "srun", "-n2", *RANK, "again"], on_one_host=True)
        check(TWO_ON_ONE, [*cluster, "srun", "-n1", *HOROVODRUN, "-np", "2", *RANK], on_one_host=True)


@pytest.mark.parametrize("flavour", MPIRUN)
def test_mpirun_inside_other_launchers_variables(flavour):
    require(MPIRUN[flavour][0])
    outer = by_hand(0, 1, SLURM_PROCID=0, SLURM_STEP_ID=0, SLURM_STEP_NUM_TASKS=1)
    check(TWO_ON_ONE, [*outer, *MPIRUN[flavour], "-np", "2", *RANK, "again"], on_one_host=True)


@pytest.mark.slow
def test_mpi4py_communicators():
    require("mpirun.openmpi")
    pytest.importorskip("mpi4py")
    command = [*env(MPI4PY_LIBMPI="libmpi.so.40"), *MPIRUN["openmpi"], "-np", "3", *RANK, "communicators"]
    check([[rank, 3, rank, 3] for rank in range(3)], command)


def test_every_member_of_a_communicator_hears_of_a_rank_that_is_locked_out(hosts):
    require("mpirun.openmpi")
    pytest.importorskip("mpi4py")
    launcher = [*hosts[0], *env(MPI4PY_LIBMPI="libmpi.so.40"), *MPIRUN["openmpi"]]
    rank = [*RANK, "report_refusal"]
    ((code, output),) = run([*launcher, "-np", "1", *rank, ":", "-np", "1", *with_own_folders("far"), *rank])
    assert not code and output.count("rank 1 has no private way") == 2, output


def test_aprun_variables_with_mpi4py(hosts):
    require("mpirun.openmpi")
    pytest.importorskip("mpi4py")
    as_aprun = ["sh", "-c", 'exec env -u OMPI_COMM_WORLD_RANK ALPS_APP_PE=$OMPI_COMM_WORLD_RANK "$@"', "sh"]
    launcher = [*hosts[0], *env(MPI4PY_LIBMPI="libmpi.so.40"), *MPIRUN["openmpi"], "-np", "2"]
    check(TWO_ON_ONE, [*launcher, *as_aprun, *RANK])


@pytest.mark.slow
def test_rank_zero_outlasts_the_start_of_ranks_outside_its_comm():
    check([[0, 1, 0, 1], *TWO_ON_ONE], *([*by_hand(rank, 3), *RANK, "apart"] for rank in range(3)))


def test_a_timeout_says_who_is_missing():
    first, other = run(*([*by_hand(at, 3, MASTER_PORT=1 + at, HOROVOD_START_TIMEOUT=0.3), *RANK] for at in (0, 1)))
    assert first[0] and "rank 0 arrived, and ranks 1, 2 did not" in first[1]
    assert other[0] and "rank 1 arrived, and rank 0 did not" in other[1]
    assert not published()


@pytest.mark.slow
def test_a_given_secret_is_never_published_and_ctrl_c_ends_the_wait():
    with started([*by_hand(0, ROUNDEL_SECRET="swordfish"), *RANK]) as first:
        wait_until(lambda: published() or first.poll() is not None, seconds=200)
        assert first.poll() is None, first.communicate()[0]
        (connect_info,) = published()
        assert connect_info.stat().st_mode & 0o777 == 0o600
        assert "swordfish" not in connect_info.read_text()
        wrong, missing = run([*by_hand(1, ROUNDEL_SECRET="other"), *RANK], [*by_hand(1), *RANK])
        assert "Rank 0 holds a different secret" in wrong[1]
        assert "this rank does not" in missing[1]
        first.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in first.communicate(timeout=20)[0]
    assert not published()


def test_different_versions_are_refused(tmp_path):
    record = tmp_path / "roundel-9.9.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: roundel\nVersion: 9.9\n")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    for code, output in run([*by_hand(0), *RANK], [*by_hand(1, PYTHONPATH=path), *RANK]):
        assert code and re.search("different versions of Roundel: .* on rank 0; 9.9 on rank 1", output), output


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("HOROVOD_RANK=0 HOROVOD_SIZE=2", "original Horovod's horovodrun"),
        ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR is not set"),
        ("RANK=2 WORLD_SIZE=2 MASTER_ADDR=localhost", "rank 2 of 2"),
        ("RANK=one WORLD_SIZE=2 MASTER_ADDR=localhost", "RANK is 'one'"),
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=localhost GLOO_SOCKET_IFNAME=absent0", "GLOO_SOCKET_IFNAME.*choose from"),
        ("PMI_RANK=0 PMI_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=http", "MASTER_PORT is 'http'"),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2", "MASTER_ADDR.*mpi4py"),
        ("SLURM_PROCID=0 SLURM_STEP_ID=0", "SLURM_STEP_NUM_TASKS is not set"),
        ("MV2_COMM_WORLD_RANK=0 MV2_COMM_WORLD_SIZE=2", "MVAPICH does not say where rank 0 runs"),
        ("PET_NNODES=2 PET_NODE_RANK=0", "Start the script with `torchrun"),
        ("PET_NNODES=1:4", "Start the script with `torchrun"),
        ("JSM_NAMESPACE_RANK=0 JSM_NAMESPACE_SIZE=2", "does not know their launcher"),
        ("NODE_RANK=0 WORLD_SIZE=2", "does not know their launcher"),
        ("ALPS_APP_PE=0", "aprun does not say how many"),
    ],
)
def test_bad_variables_are_named(monkeypatch, variables, message):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    for assignment in variables.split():
        monkeypatch.setenv(*assignment.split("="))
    with pytest.raises(ValueError, match=message):
        meet(None, Settings.from_environment())


@pytest.mark.parametrize("step", ["", "4294967290"], ids=["sbatch", "salloc"])
def test_a_slurm_allocation_is_no_launcher(monkeypatch, step):
    for variable, value in {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_STEP_ID": step}.items():
        monkeypatch.setenv(variable, value)
    assert detect() is None


@pytest.mark.parametrize(("shell", "size"), [(["bash", "--norc", "-i"], "None"), (["bash", "job.sh"], "4")])
def test_a_shell_from_srun_pty_is_no_rank_but_a_script_is(shell, size):
    Path("ask.py").write_text("from horovod._core.bootstrap.launchers import *\nprint(detect() and detect().size)")
    Path("job.sh").write_text(line := f"{sys.executable} ask.py; exit\n")
    step = env(SLURM_PROCID=0, SLURM_STEP_ID=0, SLURM_STEP_NUM_TASKS=4, SLURM_PTY_PORT=1, PMI_RANK=0, PMI_SIZE=4)
    done = subprocess.run([*step, *shell], input=line, capture_output=True, text=True, start_new_session=True)
    assert done.stdout.split()[-1:] == [size], done.stderr


names = st.text("abc-.019", min_size=1, max_size=4)
numbers = st.text("0123456789", min_size=1, max_size=3)
ranges = st.lists(st.lists(numbers, min_size=1, max_size=2), min_size=1, max_size=3)


@given(st.lists(st.tuples(st.lists(st.tuples(names, ranges), max_size=2), names), min_size=1, max_size=3))
def test_first_node_of_any_list(groups):
    text = ",".join(
        "".join(f"{name}[{','.join(map('-'.join, spans))}]" for name, spans in parts) + end for parts, end in groups
    )
    parts, end = groups[0]
    assert first_node(text) == "".join(name + spans[0][0] for name, spans in parts) + end


@given(st.text("n1[],- ", max_size=10))
def test_any_text_gives_a_name_or_a_value_error(text):
    try:
        node = first_node(text)
    except ValueError as error:
        assert repr(text) in str(error)
    else:
        assert re.fullmatch("[n1-]+", node)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=12), st.booleans())
def test_hosts_are_recovered_from_local_ranks(hosts, equal_names):
    hosts = sorted(hosts) if equal_names else hosts
    labels = ["same"] * len(hosts) if equal_names else hosts
    assert place(number_hosts(labels, [each.local_rank for each in place(hosts)])) == place(hosts)
