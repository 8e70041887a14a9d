"""The record that --output-filename keeps, and the page that is made from it."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import fake_jobs
import fake_worker
import pytest
from fake_jobs import HOROVODRUN, KILL, generation, published, run_in_worker

import horovod
from horovod.runner._record import Journal
from horovod.runner._record.writing import keeping_in
from waiting import wait_until

launch = fake_jobs.launch
HANG = "def stuck_in_loader():\n    publish('hangs', 1); time.sleep(100)\nstuck_in_loader()"
CHECKPOINT = "checkpoint_report.report_checkpoint('runs/checkpoint-0-5')"
EMPTY = {"version": 1, "command": "x", "started": 1, "exit_code": 0, "events": [], "histories": [], "findings": ""}


def record():
    return json.loads(Path("logs/record.json").read_text())


def kinds():
    return [event["kind"] for event in record()["events"]]


def text_of(kind):
    return next(event["text"] for event in record()["events"] if event["kind"] == kind)


def innermost_calls(snapshot):
    return {rank: group["threads"]["MainThread"][-1] for group in snapshot["stacks"] for rank in group["ranks"]}


def horovodrun(words):
    done = subprocess.run([*HOROVODRUN, *words.split()], capture_output=True, text=True, timeout=60)
    return done.returncode, done.stderr


def test_a_record_covers_every_attempt_and_hides_the_secret(launch, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "from-the-environment")
    launcher = launch("-np 2 -H localhost:2 --max-restarts 1 --output-filename logs --log-level ERROR")
    generation(0)
    secret = published("started0")["ROUNDEL_SECRET"]
    Path("generation0").unlink()
    run_in_worker(0, f"{CHECKPOINT}\n{HANG}")
    published("hangs")
    run_in_worker(1, "raise KeyError(os.environ['ROUNDEL_SECRET'])")
    wait_until(lambda: "KeyError" in launcher.messages())
    assert launcher.finish() == 0
    assert kinds() == ["start", "checkpoint", "failure", "restart", "end"]
    assert text_of("checkpoint") == "wrote runs/checkpoint-0-5"
    assert text_of("failure").endswith("rank 1 on localhost raised KeyError: '<secret>'")
    kept = record()
    assert (kept["version"], kept["exit_code"], kept["attempts"], len(kept["histories"])) == (1, 0, 2, 2)
    assert kept["command"].endswith("fake_worker.py") and [rank["rank"] for rank in kept["ranks"]] == [0, 1]
    (snapshot,) = kept["snapshots"]
    assert (snapshot["reason"], snapshot["attempt"], snapshot["unanswered"]) == ("failure", 0, [])
    assert innermost_calls(snapshot)[0] == "stuck_in_loader"
    assert snapshot["calls"][1] == {"ranks": [1], "calls": ["allreduce of worker 1"]}
    log = Path("logs/launcher.log").read_text()
    assert "raised KeyError" in log and "restart 1" not in log
    assert not any(word in text for word in (secret, "from-the-environment") for text in (log, json.dumps(kept)))


@pytest.mark.parametrize("flags", ["", "--min-np 1"])
def test_a_late_rank_gives_its_stack_before_it_is_ended(launch, flags):
    launcher = launch(f"-np 2 --output-filename logs --stall-check-shutdown-time-seconds 0.5 {flags}")
    generation(0)
    run_in_worker(1, HANG)
    published("hangs")
    run_in_worker(0, "self.wait_for_the_others()")
    if flags:
        launcher.await_message("reset 1")
        assert launcher.finish() == 0
    else:
        assert launcher.end()[0] == record()["exit_code"] == 1
    assert kinds() == ["start", "stall", "failure", *["reset"] * bool(flags), "end"]
    (snapshot,) = record()["snapshots"]
    assert snapshot["reason"] == "stall" and innermost_calls(snapshot)[1] == "stuck_in_loader"


def test_a_killed_launcher_leaves_the_failure_and_the_stacks(launch):
    launcher = launch("-np 2 -H localhost:2 --output-filename logs --checkpoint-dir kept --grace-seconds 100")
    generation(0)
    run_in_worker(0, f"signal.signal(signal.SIGTERM, signal.SIG_IGN)\n{HANG}")
    published("hangs")
    run_in_worker(1, KILL)
    wait_until(lambda: "failure" in kinds() and any(each["stacks"] for each in record()["snapshots"]))
    launcher.process.kill()
    launcher.process.wait()
    assert record()["exit_code"] is None and "rank 1 on localhost was killed by SIGKILL" in text_of("failure")
    assert record()["snapshots"][0]["unanswered"] == [1]


def test_a_job_that_is_stopped_leaves_its_stacks_and_its_page(launch):
    launcher = launch("-np 1 --output-filename logs --report-file logs/run.html")
    run_in_worker(0, HANG)
    published("hangs")
    launcher.process.terminate()
    assert launcher.end() == (143, "the report is in logs/run.html")
    (snapshot,) = record()["snapshots"]
    assert snapshot["reason"] == "signal" and innermost_calls(snapshot) == {0: "stuck_in_loader"}
    assert text_of("end") == "the job ended with exit code 143: the job was stopped by SIGTERM"
    assert horovodrun("--report-file again.html --from-record logs") == (0, "")
    assert all("fake_worker.py" in Path(page).read_text() for page in ("logs/run.html", "again.html"))


def test_a_page_needs_no_output_folder(launch):
    assert launch("-np 1 --report-file run.html", [sys.executable, "-c", "exit(3)"]).end()[0] == 3
    assert "exited with code 3" in Path("run.html").read_text()


def test_a_function_has_a_record(launch):
    Path("finish").touch()
    assert horovod.run(fake_worker.train, output_filename="logs") == [0]
    assert (record()["command"], record()["exit_code"], kinds()) == ("horovod.run(train)", 0, ["start", "end"])


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give a link to another user")
@pytest.mark.parametrize("name", ["launcher.log", ".record.json.draft", "rank.0/stdout", "rank.0"])
def test_another_users_link_in_the_folder_is_not_followed(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    own, link = tmp_path / "own" / "stdout", tmp_path / "logs" / name
    own.parent.mkdir()
    own.write_text("kept")
    link.parent.mkdir(parents=True)
    link.symlink_to(own.parent if name == "rank.0" else own)
    os.lchown(link, 12345, 12345)
    assert "another user's symbolic link" in horovodrun("-np 1 --output-filename logs echo new")[1]
    assert own.read_text() == "kept"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_reported_once_and_does_no_harm(launch):
    Path("logs").mkdir()
    for name in ".record.json.draft", "launcher.log":
        Path("logs", name).symlink_to("/dev/full")
    launcher = launch("-np 1 --output-filename logs")
    launcher.await_message("No space left")
    assert launcher.finish() == 0 and launcher.messages().count("No space left") == 1
    assert record()["exit_code"] == 0  # The draft that failed was removed, so there was room again.


def test_a_flood_of_events_and_messages_is_bounded(tmp_path):
    journal, losses = Journal(), []
    with keeping_in(tmp_path, journal, losses.append):
        journal.begin("train")
        for number in range(1500):
            journal.note("stall" if number == 700 else "checkpoint", f"{number} {'é' * 10_000} last")
            journal.note_message("x" * 10_000)
    kept = json.loads((tmp_path / "record.json").read_text())
    numbers = [event["text"].split()[0] for event in kept["events"]]
    assert len(numbers) == 500 and numbers[:8] == ["train", "0", "1", "2", "3", "4", "700", "1008"]
    assert kept["event_counts"]["checkpoint"] == 1499 and kept["events"][1]["text"].endswith("é last")
    assert max(len(event["text"].encode()) for event in kept["events"]) < 8_010
    sizes = {path.name: path.stat().st_size for path in tmp_path.glob("launcher.log*")}
    assert len(sizes) == 2 and max(sizes.values()) <= 4 << 20 and not losses


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (None, "cannot read the record logs/record.json: No such file"),
        ('{"version": 1, "comm', "is damaged (it is not JSON"),
        ("[" * 100_000, "is damaged"),
        (json.dumps(EMPTY | {"events": [{"time": "noon"}]}), "is damaged ('time'"),
        ('{"version": 2}', "has version 2, and this release reads 1; upgrade"),
        (65 << 20, "larger than a record's limit"),
    ],
    ids=["missing", "cut", "deep", "mistyped", "newer", "large"],
)
def test_a_bad_record_is_refused(launch, contents, words):
    Path("logs").mkdir()
    if contents:
        with open("logs/record.json", "w") as file:
            file.write(contents) if isinstance(contents, str) else file.truncate(contents)
    code, errors = horovodrun("--report-file run.html --from-record logs")
    assert code == 2 and words in errors and not Path("run.html").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-np 1 --report-file nowhere/run.html touch ran", "cannot write nowhere/run.html: No such file"),
        ("-np 1 --report-file . touch ran", "Is a directory"),
        ("--from-record old.json", "--from-record runs no job"),
        ("--report-file old.json --from-record old.json", "is the record itself"),
    ],
)
def test_a_page_that_cannot_be_written_is_refused_before_the_job(launch, flags, words):
    Path("old.json").write_text(json.dumps(EMPTY))
    code, errors = horovodrun(flags)
    assert code == 2 and words in errors and not Path("ran").exists()


def test_only_the_leading_host_keeps_a_record_and_serves_metrics(launch, monkeypatch):
    monkeypatch.setenv("ROUNDEL_SECRET", "a secret of this test's own")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"-np 2 --coordinator 127.0.0.1:{port} --num-hosts 2 --output-filename logs --metrics-port 0 --detect-nan"
    leader, follower = (launch(f"{flags} --host-rank {place}") for place in (0, 1))
    generation(0)
    assert (leader.finish(), follower.finish()) == (0, 0)
    assert kinds() == ["start", "warning", "end"] and text_of("warning").startswith("--detect-nan had no effect")
    assert "metrics" in leader.messages() and not any(word in follower.messages() for word in ("metrics", "effect"))
