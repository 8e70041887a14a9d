"""The last commit reaches the disk however a job ends."""

import pytest
from checkpoint_jobs import (
    audit_samples,
    checkpoints,
    counting,
    elastic,
    first_step,
    output_of,
    run,
    run_resumable,
    saved_steps,
    start,
)

from waiting import wait_until

SHARDED = "wrapping = {'shard_state': True}"


def ending_of(output):
    return output.rpartition("ends with")[2].split()[0]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The result of six steps on two ranks."""
    return ending_of(run(tmp_path_factory.mktemp("unbroken"), counting(), 6, ranks=2))


def killing(rank):
    return f"""
    def after_commit(state):
        if (state.step, hvd.rank()) == (3, {rank}) and once("killed"):
            hvd.allreduce(torch.ones(1))
            die()
        elif state.step == 3:
            hvd.allreduce(torch.ones(1))  # All ranks have the commit by now.
    """


def test_a_warning_signal_writes_a_checkpoint_and_training_goes_on(tmp_path):
    run_resumable(tmp_path, how="SIGUSR1", stop_at=5, who=0)
    assert saved_steps(tmp_path) == [6, 24]


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("set_up", ["", SHARDED], ids=["whole", "sharded"])
def test_an_error_inside_one_ranks_commit_leaves_the_commit_before(tmp_path, unbroken, rank, set_up):
    failing = f"""
    class Fragile:
        def load_state_dict(self, saved): pass
        def state_dict(self):
            if "state" in globals() and (state.step, hvd.rank()) == (4, {rank}) and once("failed"):
                raise MemoryError("no room for the copy")
            return {{}}
    values = {{"fragile": Fragile()}}
    """
    assert "no room for the copy" in run(tmp_path, counting(set_up, failing), 6, ranks=2, fails=True)
    output = run(tmp_path, counting(set_up, failing), 6, ranks=2)
    assert first_step(output) == 3 and ending_of(output) == unbroken and "WARNING" not in output


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_inside_one_ranks_commit_leaves_that_commit(tmp_path, name):
    signalled = f"""
    class Signalled:
        def load_state_dict(self, saved): pass
        def state_dict(self):
            if "state" in globals() and (state.step, hvd.rank()) == (4, 1):
                os.kill(os.getpid(), signal.{name})
            return {{}}
    values = {{"signalled": Signalled()}}
    """
    run(tmp_path, counting(SHARDED, signalled), 99, ranks=2, fails=True)
    assert saved_steps(tmp_path) == [4 if name == "SIGINT" else 5]  # Only Ctrl-C does not wait for the next commit.


def test_a_rank_whose_stop_signal_comes_just_after_the_commit_exits_quietly(tmp_path):
    signalled = """
    def stop(state, rank):
        if (state.step, hvd.rank()) == (3, rank):
            os.kill(os.getpid(), signal.SIGTERM)
    def before_commit(state): stop(state, 0)
    def after_commit(state): stop(state, 1)
    """
    assert "Traceback" not in run(tmp_path, counting(signalled), 99, ranks=2, fails=True)
    assert saved_steps(tmp_path) == [3]


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_stops_a_job_that_is_in_a_destructor(tmp_path, name):
    signalled = f"""
    class Slow:
        def __del__(self):
            os.kill(os.getpid(), signal.{name})
            time.sleep(20)
    class Faulty:
        def __del__(self):
            raise ValueError("an error of the script's own")
    def after_commit(state):
        if state.step == 3:
            Faulty()
            Slow()
            time.sleep(20)
    """
    output = run(tmp_path, counting(signalled), 6, fails=True)
    assert saved_steps(tmp_path) == [3]
    assert output.count("Exception ignored") == 1 and "an error of the script's own" in output


@pytest.mark.parametrize("rank", [0, 1])
def test_the_others_cover_for_a_lost_rank(tmp_path, unbroken, rank):
    run(tmp_path, counting(killing(rank)), 6, ranks=2, fails=True)
    output = run(tmp_path, counting(killing(rank)), 6, ranks=2)
    assert first_step(output) == 3 and ending_of(output) == unbroken
    assert f"lacks what only rank {rank} had" in output


def test_the_others_cover_for_a_rank_0_that_is_lost_while_it_writes(tmp_path):
    killed_writing = """
    def before_commit(state):
        if (state.step, hvd.rank()) == (3, 0):
            os.fsync = lambda descriptor: (time.sleep(0.5), die())
            os.kill(os.getpid(), signal.SIGUSR1)
    def after_commit(state):
        time.sleep(60 * ((state.step, hvd.rank()) == (3, 0)))
    """
    run(tmp_path, counting(killed_writing), 6, ranks=3, flags="--grace-seconds 1000", fails=True)
    assert first_step(run(tmp_path, counting(), 6)) == 3


def test_rank_0_covers_for_a_rank_that_is_lost_after_the_last_step(tmp_path):
    run(tmp_path, counting(killing(1)), 3, ranks=2, fails=True)
    assert saved_steps(tmp_path) == [3]


@pytest.mark.parametrize("rank", [0, 1])
def test_local_sgd_resumes_its_period_without_a_lost_rank(tmp_path, rank):
    source = counting("wrapping = {'average_weights_every': 4}", killing(rank))
    run(tmp_path, source, 8, ranks=2, fails=True)
    output = run(tmp_path, source, 8, ranks=2)
    assert first_step(output) == 3 and output.count(f"ends with {ending_of(output)}") == 2


def test_a_lost_shard_of_a_fixed_job_leaves_the_checkpoint_before(tmp_path, unbroken):
    asks = "def before_commit(state): state.step == 1 and os.kill(os.getpid(), signal.SIGUSR1)"
    waits = "def after_commit(state, kill=after_commit): state._committer.checkpointer._writer.wait(), kill(state)"
    source = counting(SHARDED, asks, killing(1), waits)
    run(tmp_path, source, 6, ranks=2, fails=True)
    output = run(tmp_path, source, 6, ranks=2)
    assert first_step(output) == 1 and ending_of(output) == unbroken


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("set_up", ["", SHARDED], ids=["whole", "sharded"])
def test_an_elastic_survivor_that_waits_for_a_host_saves_when_it_is_stopped(tmp_path, unbroken, rank, set_up):
    (tmp_path / "discover").write_text("#!/bin/sh\necho 127.0.0.1:1\necho 127.0.0.2:1\n")
    (tmp_path / "discover").chmod(0o700)
    source = counting(set_up, killing(rank))
    with start(tmp_path, source, 6, ranks=2, flags="--host-discovery-script ./discover") as job:
        wait_until(lambda: "SIGKILL" in output_of(tmp_path))
        job.terminate()
        assert job.wait(60)
    output = run(tmp_path, source, 6, ranks=2)
    assert first_step(output) == 3 and ending_of(output) == unbroken


def test_an_elastic_job_writes_after_a_loss(tmp_path):
    options = {"stop_at": 3, "who": 2, "sharded": True}
    assert "starts at step 3 on 2" in run_resumable(tmp_path, 3, elastic(3), epochs=1, **options)
    assert first_step(run_resumable(tmp_path, 1)) == 11
    audit_samples(tmp_path)


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_an_elastic_job_that_loses_rank_0_before_its_first_sync_resumes_or_fails(tmp_path, has_checkpoint):
    if has_checkpoint:
        run(tmp_path, counting(), 2, ranks=2)
    source = counting().replace("train(state)\nprint", "hvd.rank() == 0 and die()\ntrain(state)\nprint")
    output = run(tmp_path, source, 4, ranks=2, flags=elastic(2), fails=not has_checkpoint)
    if has_checkpoint:
        assert first_step(output) == 2 and saved_steps(tmp_path) == [2, 4]
    else:
        assert "Rank 0 was lost before" in output and "starts at" not in output


def test_the_launcher_waits_for_a_slow_write_after_a_failure(tmp_path):
    slow = """
    flush = os.fsync
    def after_commit(state):
        if hvd.rank() == 1:
            raise ValueError("a bad batch")
        os.fsync = lambda descriptor: (time.sleep(6 * once("slept")), flush(descriptor))
    """
    run(tmp_path, counting(slow), 2, ranks=2, fails=True)
    assert saved_steps(tmp_path) == [1]


UNEVEN = """
model = nn.Linear(1, 1)
optimizer = hvd.DistributedOptimizer(optim.SGD(model.parameters(), 0.5))

@hvd.elastic.run
def train(state):
    print("starts at step", state.step)
    while state.step < (2 if hvd.rank() == int(sys.argv[1]) else 4):
        optimizer.zero_grad()
        model(torch.ones(1)).sum().backward()
        optimizer.step()
        state.step += 1
        state.commit()
    hvd.join()

train(hvd.elastic.TorchState(model, optimizer, step=0, **eval(sys.argv[2])))
print("ends with", model.weight.item())
"""


@pytest.mark.parametrize("joined", [0, 1])
def test_a_commit_while_a_rank_is_in_join_is_kept(tmp_path, joined):
    first = run(tmp_path, UNEVEN, joined, "{}", ranks=2)
    assert saved_steps(tmp_path)[-1] == 4 and (checkpoints(tmp_path)[-1] / "finished").exists()
    second = run(tmp_path, UNEVEN, joined, "{}", ranks=2)
    assert first_step(second) == 4 and ending_of(second) == ending_of(first)


def test_a_commit_that_needs_a_joined_ranks_values_is_reported(tmp_path):
    output = run(tmp_path, UNEVEN, 1, "{'own': hvd.elastic.PerRank(0)}", ranks=2)
    assert "Call state.commit() after hvd.join()" in output
