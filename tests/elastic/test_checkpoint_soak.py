"""Whole jobs are ended at random moments, and resumed. SOAK_KILLS and SOAK_SEED make it longer, or different."""

import collections
import os
import random
import signal
import time

import psutil
import pytest
from checkpoint_jobs import audit_samples, first_step, output_of, result_of, run_resumable, start_resumable

from waiting import wait_until

KILLS, SEED = int(os.environ.get("SOAK_KILLS", 5)), int(os.environ.get("SOAK_SEED", 0))
STOPS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
ENDINGS = [(target, number) for target in ("launcher", "rank", "group") for number in STOPS]
ENDINGS.append(("loader", signal.SIGKILL))


def finish_and_audit(folder, **options):
    (folder / "finish").touch()
    output = run_resumable(folder, 2, **options)
    audit_samples(folder)
    return output


def test_the_job_is_stopped_at_the_end_of_an_epoch(tmp_path):
    run_resumable(tmp_path, epochs=10**6, how="SIGTERM", stop_at=11, fails=True)
    assert first_step(finish_and_audit(tmp_path, epochs=10**6)) == 12
    assert result_of(tmp_path)["step"] == 24


@pytest.mark.timeout(300 + 30 * KILLS)
def test_the_whole_job_is_killed(tmp_path):
    chance, options, steps, torn = random.Random(SEED), {"epochs": 10**6, "ballast": 2**20}, [], 0
    for _ in range(KILLS):
        ranks, is_sharded = chance.randint(1, 4), chance.random() < 0.5
        with start_resumable(tmp_path, ranks, "--checkpoint-every 0", sharded=is_sharded, **options) as job:
            wait_until(lambda job=job: "starts at" in output_of(tmp_path) or job.poll() is not None, 120)
            time.sleep(chance.uniform(0, 0.6))
            assert job.poll() is None
        assert "damaged" not in output_of(tmp_path)
        steps.append(first_step(output_of(tmp_path)))
        torn += any((tmp_path / "saved").glob("*.partial"))
    finish_and_audit(tmp_path, **options)
    assert steps == sorted(steps) and steps[-1] > 0
    print(f"{KILLS} kills, {torn} during a write, {result_of(tmp_path)['step']} steps")


def commits_in(folder):
    """The rank, process and step of each call of commit() that has returned."""
    return [tuple(map(int, line.split())) for line in (folder / "commits").read_text().split("\n")[:-1]]


def process_of(folder, job, rank):
    def committed():
        assert job.poll() is None, "the job has ended"
        return next((pid for number, pid, _ in commits_in(folder) if number == rank), None)

    return wait_until(committed, 120)


def send(number, target, job, pid):
    if target == "launcher":
        job.send_signal(number)
    elif target == "rank":
        os.kill(pid, number)
    elif target == "group":
        os.killpg(os.getpgid(pid), number)
    else:
        psutil.Process(pid).children()[0].send_signal(number)


@pytest.mark.timeout(300 + 60 * KILLS)
def test_no_commit_is_lost_after_a_signal(tmp_path):
    chance, committed, counts = random.Random(SEED), 0, collections.Counter()
    endings = [ending for _ in range(0, KILLS, len(ENDINGS)) for ending in chance.sample(ENDINGS, len(ENDINGS))]
    for target, number in endings[:KILLS]:
        ranks, flags = chance.randint(1, 3), f"--checkpoint-every {chance.choice([0, 300])}"
        options = {"epochs": 10**6, "loaders": 1, "keeps_loaders": target == "loader" or chance.random() < 0.5}
        options |= {"sharded": chance.random() < 0.5, "disk_seconds": chance.choice([0, 0.3, 0.3, 1, 5])}
        options["commit_every"] = chance.choice([1, 1, 3])
        print(f"{number.name} to the {target}, with {ranks} ranks, {flags} and {options}")
        (tmp_path / "commits").write_text("")
        with start_resumable(tmp_path, ranks, flags, **options) as job:
            pid = process_of(tmp_path, job, chance.randrange(ranks))
            time.sleep(chance.uniform(0, 0.4))
            send(number, target, job, pid)
            assert job.wait(120)
        output = output_of(tmp_path)
        assert first_step(output) >= committed and "damaged" not in output and "had not stopped" not in output
        committed = max(step for _, _, step in commits_in(tmp_path))
        counts[f"{number.name} to the {target}"] += 1
    assert first_step(finish_and_audit(tmp_path, epochs=10**6)) >= committed
    print(f"{dict(counts)}: {result_of(tmp_path)['step']} steps are in order")
