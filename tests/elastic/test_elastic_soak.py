"""Workers are killed at random moments. SOAK_KILLS and SOAK_SEED make it longer, or different."""

import collections
import os
import random
import time

import pytest
from elastic_job import HOSTS, ElasticJob

from waiting import wait_until

KILLS, SEED = int(os.environ.get("SOAK_KILLS", 5)), int(os.environ.get("SOAK_SEED", 0))
WORKERS = 4


def living(job, event):
    """The processes of the workers that have noted `event`, oldest first."""
    processes = {process.pid: process for process in job.processes()}
    return [processes[pid] for pid in dict.fromkeys(entry["pid"] for entry in job.journal(event)) if pid in processes]


def wait_for_holders(job, count, killed):
    def enough_holders():
        assert job.launcher.poll() is None, "the job has ended"
        holders = [each for each in living(job, "synced") if each not in killed]
        return holders if len(holders) >= count else None

    return wait_until(enough_holders, 120)


def kill_at_random(job, chance):
    killed = []
    wait_for_holders(job, WORKERS, killed)
    while len(killed) < KILLS:
        # When two kills come together, the second lands while the others are recovering.
        pauses = [chance.uniform(0, 1), chance.uniform(0, 0.1)][: min(chance.choice([1, 1, 2]), KILLS - len(killed))]
        holders = wait_for_holders(job, len(pauses) + 1, killed)
        # One worker must survive to keep the state. In the second half it is always the same one, so leaks add up.
        spared = holders[0] if len(killed) >= KILLS / 2 else chance.choice(holders)
        for pause in pauses:
            victims = [each for each in living(job, "started") if each != spared and each not in killed]
            time.sleep(pause)
            killed.append(chance.choice(victims))
            killed[-1].kill()


def kill_one_at_a_time(job, chance):
    """Sharded state has two copies, so it is promised to outlive one loss, and the next once it has been dealt anew."""
    killed = []
    for _ in range(KILLS):
        holders = wait_for_holders(job, WORKERS, killed)
        time.sleep(chance.uniform(0, 1))
        killed.append(chance.choice(holders))
        killed[-1].kill()


def audit_descriptors(syncs):
    """A loader closes its pipes in the background, so a worker may be above the usual count, but not stay there."""
    usual, excesses = {}, collections.defaultdict(list)
    roles = [(sync["rank"] == 0, sync["size"]) for sync in syncs]
    for role, sync in zip(roles, syncs, strict=True):
        usual[role] = min(usual.get(role, sync["descriptors"]), sync["descriptors"])
    for role, sync in zip(roles, syncs, strict=True):
        excesses[sync["pid"]].append(sync["descriptors"] - usual[role])
    print("descriptors above the usual, at each sync of the longest-lived:", max(excesses.values(), key=len))
    assert all(min(each[-3:]) <= 2 for each in excesses.values() if len(each) >= 3)


@pytest.mark.timeout(450 + 30 * KILLS)
@pytest.mark.parametrize("plan", [{}, {"is_sharded": True}, {"ddp": "once"}], ids=["whole", "sharded", "ddp"])
def test_soak(tmp_path, plan):
    (tmp_path / "hold").touch()
    with ElasticJob(tmp_path, HOSTS[:WORKERS], loaders=1, **plan) as job:
        (kill_one_at_a_time if "is_sharded" in plan else kill_at_random)(job, random.Random(SEED))
        (tmp_path / "hold").unlink()
        steps = job.audit()
    assert len(job.journal("started")) == WORKERS + KILLS, "a survivor lost its process"
    audit_descriptors(job.journal("synced"))
    print(f"{KILLS} kills, {len(steps)} steps and {steps[-1]['epoch'] + 1} epochs are in order")
