"""The verdict of `horovodrun --report`, on simulated ranks. Every job is seeded."""

import math
import random
import re

import pytest

from horovod._control.health import GLOO_ON_ONE_HOST, LINK, SHARED_MEMORY, History, Memory, Status, Usage, WorkerState
from horovod._control.health.usage_report import describe_usage, name_straggler
from simulated_jobs import MIB, SimulatedJob, all_but


@pytest.mark.parametrize(("size", "seeds", "compute"), [(2, 40, 0.1), (8, 15, 0.1), (1024, 2, 0.5)])
def test_sound_ranks_on_noisy_cores_are_never_named(size, seeds, compute):
    for seed in range(seeds):
        job = SimulatedJob(size, seed, is_noisy=True)
        for seconds in 2, 3, 5, 10, 20, 30, 30:
            assert name_straggler(job.run(seconds, compute=compute).history) is None, seed


@pytest.mark.parametrize(("size", "seeds"), [(2, 10), (8, 10), (1024, 1)])
@pytest.mark.parametrize(("part", "usual", "cause"), [("data", 0.001, "data loader"), ("compute", 0.1, "computing")])
def test_a_gross_straggler_is_named_with_its_cause_in_seconds_despite_the_noise(size, seeds, part, usual, cause):
    for seed in range(seeds):
        rank = random.Random(seed).randrange(size)
        job = SimulatedJob(size, seed, is_noisy=True).run(12, **{part: all_but(size, usual, [rank], 0.45)})
        sentence = name_straggler(job.history)
        assert sentence.startswith(f"The others wait for rank {rank} on node, whose {cause} takes"), seed
        assert "also" not in sentence and sentence in job.report()


@pytest.mark.parametrize("size", [2, 1024])
def test_a_small_lag_is_named_only_once_it_has_outlasted_any_slow_spell(size):
    job, compute = SimulatedJob(size), all_but(size, 0.5, [1], 0.65)
    assert "too short to tell" in job.run(20, compute=compute).report() and name_straggler(job.history) is None
    found = re.search(r"rank 1 on node, whose computing takes (\S+) ms", job.run(55, compute=compute).report())
    assert float(found[1]) == pytest.approx(650, rel=0.02)


def test_a_lag_that_costs_little_is_not_named():
    assert name_straggler(SimulatedJob(4).run(300, compute=all_but(4, 0.5, [1], 0.535)).history) is None


def test_a_rank_that_slows_down_late_in_a_long_run_is_named():
    job = SimulatedJob(4).run(2000, compute=1).run(300, compute=all_but(4, 1, [2], 1.5))
    assert name_straggler(job.history).startswith("Lately the others wait for rank 2")


def test_a_loader_whose_stalls_the_sample_misses_is_named():
    job = SimulatedJob(2).run(70, compute=0.004, data=lambda step: all_but(2, 0, [1], 0.02 * (step % 4 == 1)))
    assert "rank 1 on node, whose data loader takes 5.0 ms" in job.report()


def test_a_small_chore_that_falls_on_every_sampled_step_is_not_named():
    job = SimulatedJob(2).run(5, compute=lambda step: all_but(2, 5e-4, [0], 5e-4 + 0.002 * (step % 16 == 0)))
    assert name_straggler(job.history) is None


def test_the_late_ranks_of_one_host_are_named_together():
    hosts = [f"node{rank // 4}" for rank in range(16)]
    job = SimulatedJob(16, hosts=hosts).run(10, compute=all_but(16, 0.1, [4, 5, 6, 7], 0.3))
    assert re.search(r"rank [4-7] on node1, .*, and also for ranks .* on that host\.$", name_straggler(job.history))


def test_ranks_that_take_turns_wait_and_do_not_transfer():
    job = SimulatedJob(2).run(30, compute=lambda step: all_but(2, 0.1, [step % 2], 0.3))
    assert "take turns" in job.report() and re.search(r" 3\.0 ms \(1%\) +\d+\.\d ms \(3\d%\)", job.report())


def test_one_ranks_rare_long_pauses_do_not_make_it_a_straggler():
    job = SimulatedJob(4).run(400, compute=lambda step: all_but(4, 0.5, [0], 0.5 + 20 * (step % 100 == 0)))
    assert "no rank is steadily late" in job.report() and name_straggler(job.history) is None


def test_loaders_that_are_slow_everywhere_have_their_own_verdict():
    report = SimulatedJob(4).run(10, data=0.1).report()
    assert re.search(r"slow on every rank: waiting for data takes 4\d% .*num_workers", report), report
    assert "others wait" not in report


def test_with_a_gpu_only_the_loaders_are_compared():
    slow_host = SimulatedJob(4, has_gpu_work=True).run(10, compute=all_but(4, 0.1, [1], 0.4)).report()
    slow_loader = SimulatedJob(4, has_gpu_work=True).run(10, data=all_but(4, 0, [1], 0.4)).report()
    assert "host time" in slow_host and "wait for rank" not in slow_host
    assert "host time" in slow_loader and "may wait for rank 1 on node, whose data loader" in slow_loader


@pytest.mark.parametrize(
    ("round_trips", "transfer", "verdict"),
    [
        ([2e-5, 3e-4, 0.04], 0.3, "rank 2 on c, whose link has a round trip of 40.0 ms where theirs have at most 0.3"),
        ([2e-5, 0.03, 0.04], 0.3, "The link between the hosts"),
        ([2e-5, 0.04], 0.3, "The link between the hosts"),
        ([2e-5, 3e-4, 0.04], 0.001, "Nothing holds the job up"),
    ],
)
def test_a_hosts_link_is_blamed_if_transfer_dominates_and_it_stands_out(round_trips, transfer, verdict):
    job = SimulatedJob(len(round_trips), hosts="abc").run(5, transfer=transfer, round_trips=round_trips)
    assert verdict in job.report() and bool(name_straggler(job.history)) == ("whose link" in verdict)


@pytest.mark.parametrize(
    ("usage", "hosts", "advice", "wrong_advice"),
    [
        (Usage(10, 10, 0.2, 0.2), "aa", "Speed up the model", "Send"),
        (Usage(10, 10, 6, 1, path=LINK, could_compress=True), "ab", "compression=hvd.Compression.int8()", "DDP"),
        (Usage(10, 10, 6, 1, path=LINK), "ab", "backward_passes_per_step", "int8"),
        (Usage(10, 10, 6, 1, path=GLOO_ON_ONE_HOST), "aa", "/dev/shm", "link"),
        (Usage(10, 10, 1, 4, calls=500), "aa", "grouped_allreduce", "DDP"),
        (Usage(10, 10, 1, 4), "aa", "take turns", "no_sync"),
        (Usage(0, 10, 1, 4), "aa", "take optimizer steps", "take turns"),
        (Usage(10, 10, 6, is_torch_script=True), "ab", "(*hvd.Compression.int8().ddp_hook())", "optimizer"),
        (Usage(10, 10, 6, is_torch_script=True), "aa", 'init_process_group("roundel")', "int8"),
        (Usage(10, 10, 6, path=SHARED_MEMORY, is_torch_script=True), "aa", "gradient_as_bucket_view", "roundel"),
        (Usage(10, 10, 1, 4, is_torch_script=True), "aa", "no_sync()", "backward_passes_per_step"),
        (Usage(10, 10, 4, calls=500, is_torch_script=True), "aa", "50 separate calls", "grouped_allreduce"),
    ],
)
def test_the_advice_follows_the_largest_cost_in_the_scripts_own_terms(usage, hosts, advice, wrong_advice):
    members = [WorkerState(rank, host=host, status=Status(usage=usage)) for rank, host in enumerate(hosts)]
    report = describe_usage(members, History())
    assert advice in report and wrong_advice not in report


@pytest.mark.parametrize(
    ("mebibytes", "is_leak"),
    [
        (lambda seconds: seconds, True),
        (lambda seconds: seconds + 20 * (seconds % 7), True),
        (lambda seconds: 30 * (seconds // 30), True),
        (lambda seconds: min(seconds, 200) * 10, False),
        (lambda seconds: 2000 * (1 - math.exp(-seconds / 100)), False),
        (lambda seconds: 1000 * (seconds > 400), False),
        (lambda seconds: 10 * (seconds % 70), False),
        (lambda seconds: seconds / 100, False),
    ],
    ids=["leak", "leak under garbage", "leak by epoch", "warm-up", "slow warm-up", "jump", "garbage", "trickle"],
)
@pytest.mark.parametrize("place", ["Host", "GPU"])
def test_only_steady_growth_of_memory_is_reported(mebibytes, is_leak, place):
    def memory(rank, seconds):
        size = int((500 + rank * mebibytes(seconds)) * MIB)
        return Memory(size) if place == "Host" else Memory(500 * MIB, size)

    report = SimulatedJob(2).run(600, compute=1, memory=memory).report()
    found = re.findall(r"(\w+) memory grows steadily on rank (\d), by (\S+) MiB a minute", report)
    expected = [(place, "1", pytest.approx(60, rel=0.15))] if is_leak else []
    assert [(where, rank, float(rate)) for where, rank, rate in found] == expected
