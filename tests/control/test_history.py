"""The history of a job's steps and memory."""

import json

import pytest

from horovod._control.health import History, Memory, Status, StepTime, Usage, WorkerState, describe_usage
from simulated_jobs import MIB, START, SimulatedJob, all_but


def send(history, rank, steps, generation="first", size=2):
    status = Status(usage=Usage(len(steps), 1.0), step_times=steps)
    history.note(generation, size, WorkerState(rank, rank=rank, status=status))


def cells_of(history, rank):
    return [cells[rank] for _, cells in sorted(history.series.intervals.items()) if cells[rank].steps]


def test_what_a_rank_was_blocked_beyond_the_least_blocked_one_is_waiting():
    history = History(lambda: START)
    send(history, 0, [StepTime(2, 1.0, 0.1, 0.7, 0.0)])
    send(history, 1, [StepTime(2, 1.0, 0.5, 0.2, 0.0)])
    assert cells_of(history, 0)[0].mean_parts() == pytest.approx([0.1, 0.2, 0.2, 0.5])
    assert cells_of(history, 1)[0].mean_parts() == pytest.approx([0.5, 0.3, 0.2, 0.0])


def test_only_the_steps_that_all_ranks_chose_are_compared():
    history = History(lambda: START)
    send(history, 0, [StepTime(number, 0.01, 0, 0, 0) for number in range(2, 9)])
    send(history, 1, [StepTime(number, 0.01, 0, 0, 0) for number in range(2, 9, 2)])
    assert [sum(cell.steps for cell in cells_of(history, rank)) for rank in range(2)] == [4, 4]


def test_a_rank_that_takes_no_steps_does_not_hide_or_pile_up_the_others():
    history = History(lambda: START)
    for number in range(2, 1002):
        send(history, 0, [StepTime(number, 0.01, 0, 0, 0)])
    assert sum(cell.steps for cell in cells_of(history, 0)) == 1000 - 64 and not cells_of(history, 1)


def test_a_long_run_halves_the_resolution_and_keeps_its_shape():
    job, sizes = SimulatedJob(2), []
    for compute in 10, 10, 20, 20:
        job.run(20_000, compute=compute)
        sizes.append(len(json.dumps(job.history.to_json())))
    cells = cells_of(job.history, 0)
    assert 128 <= len(cells) <= 256 and max(sizes) < 30_000
    assert sum(cell.steps for cell in cells) == job.steps - 1
    assert [cells[0].mean_parts()[1], cells[-1].mean_parts()[1]] == pytest.approx([10, 20], rel=0.05)


def test_the_series_spans_generations_and_the_verdict_is_of_the_last():
    job = SimulatedJob(2).run(10, compute=all_but(2, 0.1, [1], 0.4))
    left_behind = job.members[1]
    job.now += 20
    job.form(3)
    job.run(10)
    job.history.note("1", 2, left_behind)
    series = job.history.series
    first_times = [min(series.middle_of(n) for n, cells in series.intervals.items() if cells[r].steps) for r in (0, 2)]
    assert first_times == pytest.approx([START, START + 30], abs=1)
    assert len(job.history.members()) == 3 and "Nothing holds the job up" in job.report()


def test_the_json_of_1024_ranks_is_bounded_and_gives_the_same_report():
    def memory(rank, seconds):
        return Memory(int((500 + seconds * (rank == 9)) * MIB))

    job = SimulatedJob(1024).run(1000, compute=all_but(1024, 5, [700], 15), memory=memory)
    text = json.dumps(job.history.to_json(), allow_nan=False)
    stored = History.from_json(json.loads(text))
    assert len(text) < 2_000_000 and len(stored.series.intervals) <= 32
    assert describe_usage(stored.members(), stored) == job.report()
    assert "wait for rank 700" in job.report() and "grows steadily on rank 9," in job.report()
