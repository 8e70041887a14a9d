"""The elastic driver."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import fake_jobs
import fake_worker
import pytest
from fake_jobs import FAKE_WORKER, HOROVODRUN, KILL, discover, generation, list_hosts, published, run_in_worker

import horovod
import namespaces
from horovod._control import new_secret
from horovod._control.coordinator import Coordinator
from horovod.runner._driver.elastic import ElasticOptions, ElasticSupervisor
from horovod.runner._driver.elastic.host_pool import Blacklist
from horovod.runner._function import FunctionJob, open_console
from horovod.runner._hosts import parse_discovered
from namespaces import FAR, NEAR
from waiting import wait_until

launch, cluster = fake_jobs.launch, namespaces.cluster
SCRIPT = "--host-discovery-script ./discover"
COOLDOWN = "--blacklist-cooldown-range 0.1 0.1"
BUG = "{}['row']"


def is_gone(worker):
    return not os.path.exists(f"/proc/{published(f'started{worker}')['pid']}")


def test_hosts_come_and_go(launch):
    list_hosts("localhost")
    launcher = launch(f"-np 2 --min-np 1 --max-np 3 --slots-per-host 2 {SCRIPT}")
    assert generation(0) == [0, 1]
    list_hosts("127.0.0.2:4", "localhost")
    assert generation(1) == [0, 1, 2]
    expected = {"ELASTIC": "1", "HOSTNAME": "127.0.0.2", "RANK": "2", "SIZE": "3", "LOCAL_RANK": "0", "CROSS_RANK": "1"}
    assert {name: published("started2")[f"HOROVOD_{name}"] for name in expected} == expected
    Path("hold3").touch()
    list_hosts("127.0.0.2:1", "localhost:1", "127.0.0.3:1")
    assert generation(2) == [0, 2]
    Path("hold3").unlink()
    assert generation(3) == [0, 2, 3]
    assert launcher.finish() == 0


def test_the_state_is_handed_over_when_every_host_changes(launch):
    list_hosts("localhost")
    launcher = launch(f"-np 1 {SCRIPT}")
    generation(0)
    list_hosts("127.0.0.2")
    assert (generation(1), generation(2)) == ([0, 1], [1])
    assert launcher.finish() == 0


def test_a_failed_workers_neighbours_stay_and_its_host_gets_no_other(launch):
    launcher = launch("-np 3 --min-np 2")
    generation(0)
    run_in_worker(0, KILL)
    assert generation(1) == [1, 2]
    run_in_worker(2, KILL)
    code, last = launcher.end()
    assert code == 137 and last.startswith("rank 1 on") and "no more can come" in launcher.messages()
    assert not Path("started3").exists()


def test_a_replacement_takes_the_free_slot_until_the_reset_limit(launch):
    launcher = launch(f"-np 2 --min-np 2 --reset-limit 1 {COOLDOWN}")
    generation(0)
    run_in_worker(0, KILL)
    assert generation(1) == [1, 2]
    assert published("started2")["HOROVOD_LOCAL_RANK"] == "0"
    run_in_worker(1, KILL)
    assert launcher.end()[0] == 137 and "past --reset-limit 1" in launcher.messages()


def test_a_bug_costs_a_worker_and_then_the_job(launch):
    launcher = launch("-np 3 --min-np 1")
    generation(0)
    run_in_worker(0, f"threading.Thread(target=time.sleep, args=(100,)).start(); {BUG}")
    assert generation(1) == [1, 2]
    launcher.await_message("a bug, not a lost host:\nTraceback")
    wait_until(lambda: is_gone(0))
    run_in_worker(2, BUG)
    code, last = launcher.end()
    assert code == 1 and last.endswith("raised KeyError: 'row'") and "has come twice" in launcher.messages()


@pytest.mark.parametrize(
    ("least", "bug", "words"),
    [(2, BUG, "fewer workers"), (1, "from horovod._errors import *; raise MismatchError('x')", "ranks disagree")],
)
def test_a_bug_never_waits_for_hosts(launch, least, bug, words):
    list_hosts("localhost:2")
    launcher = launch(f"-np 2 --min-np {least} {SCRIPT} {COOLDOWN}")
    generation(0)
    run_in_worker(1, bug)
    assert launcher.end()[0] == 1 and words in launcher.messages()


@pytest.mark.parametrize(
    ("command", "code", "words"),
    [([sys.executable, "-c", "import absent"], 1, "exited with code 1"), (["absent"], 127, "command not found")],
)
def test_a_program_that_cannot_start_is_not_retried(launch, command, code, words):
    exit_code, last = launch(f"-np 2 --min-np 1 {COOLDOWN}", command).end()
    assert exit_code == code and words in last


def test_the_state_can_be_lost(launch):
    launcher = launch(f"-np 1 --min-np 1 {COOLDOWN}")
    generation(0)
    run_in_worker(0, KILL)
    code, last = launcher.end()
    assert code == 137 and "SIGKILL" in last and "held the training state" in launcher.messages()


def test_a_rank_past_the_stall_limit_is_left_behind(launch):
    launcher = launch("-np 2 --min-np 1 --stall-check-shutdown-time-seconds 1")
    generation(0)
    run_in_worker(0, "time.sleep(100)")
    run_in_worker(1, "self.wait_for_the_others()")
    assert generation(1) == [1]
    assert launcher.finish() == 0 and "late past the stall limit" in launcher.messages()


def test_an_elastic_timeout_of_zero_in_the_environment_does_not_wait(launch, monkeypatch):
    monkeypatch.setenv("HOROVOD_ELASTIC_TIMEOUT", "0")
    list_hosts("localhost")
    code, last = launch(f"-np 2 {SCRIPT}").end()
    assert code == 1 and "after the --elastic-timeout of 0 s" in last


def test_too_few_hosts_are_waited_for(launch, monkeypatch):
    monkeypatch.setenv("HOROVOD_ELASTIC_TIMEOUT", "5")
    list_hosts("localhost")
    launcher = launch(f"-np 2 {SCRIPT}")
    launcher.await_message("waiting up to 5 s")
    list_hosts("localhost", "127.0.0.2")
    assert generation(0) == [0, 1]
    list_hosts("localhost")
    code, last = launcher.end()
    assert code == 1 and "after the --elastic-timeout of 5 s" in last


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("echo no quota >&2; exit 3", "status 3\n  its stderr: no quota"),
        ("echo asking; sleep 100", "did not finish in 1 s"),
        ("echo '<h1>Bad Gateway</h1>'", "line 1: '<h1>Bad Gateway</h1>'"),
        ("yes", "more than 1 MiB"),
    ],
)
def test_a_bad_script_at_the_start_is_quoted(launch, script, words):
    discover(script)
    launcher = launch(f"-np 1 --start-timeout {1 if 'sleep' in script else 30} {SCRIPT}")
    assert launcher.end()[0] == 2 and words in launcher.messages() and "./discover" in launcher.messages()


def test_an_empty_reply_is_waited_out_at_the_start_and_ends_no_worker_later(launch):
    discover("true")
    launcher = launch(f"-np 1 {SCRIPT}")
    launcher.await_message("no host is listed")
    list_hosts("localhost")
    assert generation(0) == [0]
    discover("true")
    launcher.await_message("printed nothing")
    assert launcher.finish() == 0


def test_a_script_that_goes_bad_earns_one_warning(launch):
    list_hosts("localhost")
    launcher = launch(f"-np 1 {SCRIPT}")
    generation(0)
    discover("echo >>runs; date +%N; exit 1")
    wait_until(lambda: Path("runs").exists() and len(Path("runs").read_text()) >= 3)
    list_hosts("localhost:2")
    assert generation(1) == [0, 1]
    assert launcher.finish() == 0 and launcher.messages().count("last good list") == 1


@pytest.mark.parametrize(
    ("first", "other", "fault", "code"), [(0, 1, KILL, 0), (1, 0, KILL, 137), (0, 1, BUG, 1), (1, 0, "sys.exit()", 0)]
)
def test_once_a_member_has_finished(launch, first, other, fault, code):
    list_hosts("localhost:2")
    launcher = launch(f"-np 2 {SCRIPT} {COOLDOWN}")
    generation(0)
    Path("hold2").touch()
    list_hosts("localhost:3")
    published("started2")
    run_in_worker(first, "sys.exit()")
    wait_until(lambda: is_gone(2))
    run_in_worker(other, fault)
    assert launcher.end()[0] == code
    assert not Path("started3").exists()


def test_ctrl_c_is_no_failure(launch):
    launcher = launch(f"-np 2 --min-np 1 {COOLDOWN}")
    generation(0)
    launcher.process.send_signal(signal.SIGINT)
    assert launcher.end() == (130, "the job was stopped by SIGINT")
    assert "bug" not in launcher.messages() and not Path("started2").exists()


def test_a_function_returns_the_last_generations_results(launch):
    with ThreadPoolExecutor() as pool:
        results = pool.submit(horovod.run, fake_worker.train, np=2, min_np=2, cooldown_range=(0, 0))
        try:
            generation(0)
            run_in_worker(0, KILL)
            generation(1)
        finally:
            Path("finish").touch()
    assert results.result() == [1, 2]


def test_a_functions_bug_is_raised_as_it_is(launch):
    with pytest.raises(ZeroDivisionError, match=r"(rank|worker) \d on"):  # a replacement can beat a slow rank to it
        horovod.run(divmod, (1, 0), np=2, min_np=1, cooldown_range=(0, 0))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--min-np 1 --blacklist-cooldown-range 2 1", "shorter first"),
        ("--min-np 1 -H localhost:1", "do not fit"),
        ("--min-np 1 --coordinator localhost:1", "needs a secret"),
        ("--host-discovery-script ./absent", "not found"),
    ],
)
def test_bad_input(launch, flags, words):
    code, last = launch(f"-np 2 {flags}").end()
    assert code == 2 and words in last


def test_a_remote_host_joins_a_local_job_and_is_lost(launch, cluster):
    def listening():
        return {line.split()[3].rpartition(":")[0] for line in cluster.near.shell("ss -ltnH").splitlines()}

    list_hosts("localhost")
    flags = ["-np", "1", *SCRIPT.split(), *cluster.ssh_flags]
    launcher = cluster.start(cluster.near, [*HOROVODRUN, *flags, *FAKE_WORKER])
    generation(0)
    assert listening() == {"127.0.0.1"}
    cluster.near.shell("ip route add unreachable 10.81.0.9")
    list_hosts("localhost", "10.81.0.9", FAR)
    assert published("generation1") == [[0, "localhost"], [1, FAR]]
    assert published("started1")["ROUNDEL_COORDINATOR"].startswith(f"{NEAR}:")
    list_hosts("localhost")
    assert generation(2) == [0]
    wait_until(lambda: "ESTAB" not in cluster.far.shell("ss -tnH"))
    list_hosts("localhost", FAR)
    assert generation(3) == [0, 2]
    cluster.far.shell("ip link set wire down")
    assert generation(4) == [0]
    Path("finish").touch()
    output = launcher.communicate(timeout=40)[0]
    assert launcher.returncode == 0, output
    assert "cannot start on 10.81.0.9" in output and f"{FAR} gets no new worker" in output, output


@pytest.mark.timeout(30)
def test_a_finder_that_lists_no_host_is_timed():
    call = FunctionJob("test", print, num_proc=1, min_num_proc=1, elastic_timeout=0.2)
    options = ElasticOptions.from_options(call.options, sys.executable, finder=dict)
    with closing(open_console()) as console, closing(Coordinator(new_secret())) as coordinator:
        result = ElasticSupervisor(call.job, console, coordinator, options).run()
    assert "--elastic-timeout" in result.message and "no host is listed" in result.message


def test_a_cooldown_doubles_within_its_range():
    blacklist = Blacklist((10, 35))
    assert [blacklist.add("a", now) for now in (0, 4, 100, 200, 300)] == [10, 6, 20, 35, 35]
    assert blacklist.holds("a", 334) and not blacklist.holds("a", 335) and not blacklist.holds("b", 0)


def test_a_discovered_line_that_is_repeated_counts_once():
    assert parse_discovered("a:2\nb\n a:2\nb\nc slots=0\n", "script", 4) == {"a": 2, "b": 4}
    with pytest.raises(ValueError, match=r"line 3: 'a:3'.*listed already"):
        parse_discovered("a:2\na:2\na:3", "script")
