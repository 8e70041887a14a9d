"""--status as JSON and as a live table, and the Prometheus endpoint, with a few ranks and with many."""

import contextlib
import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import fake_jobs
import pytest
from fake_jobs import HOROVODRUN, KILL, generation, run_in_worker
from prometheus_client.parser import text_string_to_metric_families

from horovod._control import allow_open_files, new_secret
from horovod._control.coordinator import Coordinator
from horovod._control.health import Memory, Snapshot, Status, Usage
from horovod._control.rpc import wire
from horovod.runner._cli import parse_command_line
from horovod.runner._cli.metrics import serve_metrics
from horovod.runner._cli.status_table import describe_status
from horovod.runner._record import Journal
from waiting import wait_until

launch = fake_jobs.launch
MANY = 1024


def scrape(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
        families = text_string_to_metric_families(answer.read().decode())
    samples = [sample for family in families for sample in family.samples]
    keys = ("rank", "part", "device")
    return {(each.name, *(each.labels[key] for key in keys if key in each.labels)): each.value for each in samples}


def status_as_json():
    return json.loads(subprocess.run([*HOROVODRUN, "--status", "--json"], capture_output=True, check=True).stdout)


def test_the_metrics_and_the_status_last_across_a_restart(launch):
    assert status_as_json()["jobs"] == []
    launcher = launch("-np 2 -H localhost:2 --max-restarts 1 --metrics-port 0")
    generation(0)
    url = wait_until(lambda: re.search(r"http://127\.0\.0\.1:\d+/metrics", launcher.messages()))[0]
    Path("generation0").unlink()
    run_in_worker(1, f"checkpoint_report.report_checkpoint('kept'); {KILL}")
    launcher.await_message("restart 1")
    generation(0)
    wait_until(lambda: [scrape(url).get(("roundel_steps_total", rank)) for rank in "01"] == [7, 7])
    metrics = scrape(url)
    totals = [metrics[(f"roundel_{kind}_total",)] for kind in ("restarts", "checkpoints", "failures", "resets")]
    assert totals == [1, 1, 1, 0] and metrics["roundel_step_seconds", "0"] == 0.25
    status = status_as_json()
    (job,) = status["jobs"]
    assert (status["version"], job["pid"], job["restarts"], job["straggler"]) == (1, launcher.process.pid, 1, None)
    ranks = [(rank["rank"], rank["host"], rank["step"]) for rank in job["ranks"]]
    assert ranks == [(0, "localhost", 7), (1, "localhost", 7)]
    assert launcher.finish() == 0 and "no effect" not in launcher.messages()


def test_a_taken_port_and_a_missing_package_name_the_fix(launch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, last = launch(f"-np 1 --metrics-port {taken.getsockname()[1]}", ["touch", "ran"]).end()
    assert code == 2 and last.endswith(
        "Address already in use; give --metrics-port another port, or 0 for any free one"
    )
    script = "import sys; sys.modules['prometheus_client'] = None; import horovod.runner.__main__"
    command = [sys.executable, "-c", script, "-np", "1", "--metrics-port", "0", "touch", "ran"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and 'pip install ".[metrics]"' in done.stderr and not Path("ran").exists()


@pytest.mark.parametrize(
    ("text", "place"),
    [("9400", ("127.0.0.1", 9400)), ("[::1]:1", ("::1", 1)), ("a:2", ("a", 2)), (":1", None), ("::1", None)],
)
def test_the_address_is_loopback_unless_one_is_given(text, place):
    with contextlib.nullcontext() if place else pytest.raises(SystemExit):
        assert parse_command_line(["-np", "1", "--metrics-port", text, "true"]).metrics_port == place


def test_the_table_is_redrawn_until_ctrl_c_and_shows_no_control_sequence_of_the_script(launch):
    launch("-np 1", [*fake_jobs.FAKE_WORKER, "\x1b]0;title\x07"])
    generation(0)
    screen, terminal = pty.openpty()
    variables = os.environ | {"COLUMNS": "500", "LINES": "30"}
    with subprocess.Popen([*HOROVODRUN, "--status", "--watch"], stdout=terminal, env=variables) as viewer:
        os.close(terminal)
        shown = b""
        while shown.count(b"250.0 ms") < 2:
            shown += os.read(screen, 4096)
        viewer.send_signal(signal.SIGINT)
    os.close(screen)
    assert viewer.returncode == 0 and shown.count(b"\x1b[H") >= 2
    assert rb"\x1b]0;title\x07" in shown and b"\x1b]" not in shown


@pytest.fixture(scope="module")
def large_job():
    """A journal that follows a real coordinator, and a link for each rank. Rank 700 waits for its loader."""
    allow_open_files(2 * MANY + 100)
    journal = Journal()
    journal.begin("train")
    with contextlib.ExitStack() as stack:
        coordinator = stack.enter_context(contextlib.closing(Coordinator(new_secret())))
        stack.enter_context(journal.following(coordinator))
        links, entry = [], {"key": "0", "workers": list(range(MANY)), "limits": [False, 0, 0], "is_only_watched": True}
        for rank in range(MANY):
            links.append(link := wire.connect(coordinator.host, coordinator.port, coordinator.secret))
            stack.callback(link.close)
            link.send({"type": "hello", "worker": rank, "pid": rank + 1})
            link.send({"type": "enter", "host": f"node{rank // 8}", **entry})
        for usage in Usage(10, 5.0, 1.0, 1.0, data=1.0, bytes=100), Usage(20, 6.0, 1.1, 1.2, data=1.3, bytes=200):
            for rank, link in enumerate(links):
                doing, where = ("waits for data", "\x1b[2J.py:9") if rank == 700 else ("", "train.py:5")
                status = Status(usage.steps + 1, usage=usage, doing=doing, where=where, memory=Memory(rank, 2))
                link.send({"type": "heartbeat", "status": status._replace(seconds_since_step=100.0)})
        wait_until(lambda: [rank["step"] for rank in journal.ranks()] == [21] * MANY)
        yield journal, coordinator, links


def test_the_metrics_of_many_ranks(large_job):
    with serve_metrics("127.0.0.1", 0, large_job[0]) as server:
        metrics = scrape(f"http://127.0.0.1:{server.server_address[1]}/metrics")
        server.shutdown()
    assert metrics[("roundel_ranks",)] == MANY and len(metrics) == 14 * MANY + 6
    parts = [metrics["roundel_step_part_seconds", "1023", part] for part in ("data", "compute", "transfer", "waiting")]
    assert parts == [0.03, 0.04, 0.01, 0.02] and metrics["roundel_step_seconds", "1023"] == 0.1
    assert metrics["roundel_part_seconds_total", "5", "data"] == 1.3
    assert (metrics["roundel_collective_bytes_total", "5"], metrics["roundel_memory_bytes", "5", "host"]) == (200, 5)
    assert metrics["roundel_seconds_since_step", "5"] >= 100


def test_the_table_of_many_ranks_is_short_and_shows_the_odd_one(large_job):
    job = {"pid": 1, "problem": None, "command": "train", "straggler": None, "ranks": large_job[0].ranks()}
    table = describe_status(job)
    assert len(table.splitlines()) <= 40 and "992 more, at step 21" in table
    assert re.search(r"700 +node87 +21 +100.0 ms +1\d\d\.\d s .* at \\x1b\[2J\.py:9", table)


def test_the_stacks_of_many_ranks_are_grouped_and_bounded(large_job):
    journal, coordinator, links = large_job
    coordinator.ask_for_snapshots("failure")
    wait_until(lambda: journal.to_json()["snapshots"])
    for rank, link in enumerate(links[:-1]):
        stacks = {"MainThread": ["loader" if rank == 700 else "backward"]}
        link.send({"type": "snapshot", "snapshot": Snapshot(stacks, [f"{rank} {'x' * 250}"] * 20)})
    wait_until(lambda: journal.to_json()["snapshots"][0]["unanswered"] == [MANY - 1])
    (snapshot,) = journal.to_json()["snapshots"]
    assert [len(group["ranks"]) for group in snapshot["stacks"]] == [MANY - 2, 1]
    assert snapshot["stacks"][1] == {"ranks": [700], "threads": {"MainThread": ["loader"]}}
    assert len(snapshot["calls"]) + len(snapshot["left_out"]) == MANY - 1 and len(json.dumps(snapshot)) < 1.1 * 2**20
