"""Unchanged Hugging Face and Lightning scripts resume at the very step, with the bits of a job that never stopped."""

import importlib.util
import os
import random
import re
import shutil
import subprocess
import sys

import pytest

from horovod import _checkpoint_catalog as catalog
from ranks import HOROVODRUN
from trainer_jobs import HUGGING_FACE, LIGHTNING, Job, resumed_steps

both = pytest.mark.parametrize("framework", [HUGGING_FACE, LIGHTNING])
BATCHES, BATCHES_IN_A_STEP = 15, 2  # An epoch has 5 batches, in 3 steps.

for package in "transformers", "lightning":
    if importlib.util.find_spec(package) is None:
        pytest.importorskip(package)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Gives the results of the same job without checkpoints or faults."""
    known = {}

    def results_of(job):
        if (key := repr((job.framework, job.ranks, job.options))) not in known:
            whole = Job(tmp_path_factory.mktemp("unbroken"), job.framework, job.ranks, **job.options)
            whole.run(keeps=False)
            known[key] = whole.results()
        return known[key]

    return results_of


@both
def test_a_survivor_writes_the_last_finished_step_wherever_a_rank_dies(tmp_path, unbroken, framework):
    job = Job(tmp_path, framework, scaler=True)
    output = job.survive(
        (0, "forward", 4, "SIGKILL"),  # in the second batch of step 2, with the buffers changed
        (1, "step end", 2 if framework == LIGHTNING else 1, "SIGKILL"),  # with the gradients of step 2 applied
        (0, "evaluation", 1, "SIGKILL"),  # after step 3, which ends the first epoch
        (1, "forward", 1, "SIGKILL"),  # in the first step of the next
        (0, "averaged", 3, "SIGKILL"),  # in its last step
        (1, "epoch end", 2, "SIGKILL"),  # at the very end
    )
    assert resumed_steps(output) == [1, 2, 3, 3, 5, 9], output
    assert job.results() == unbroken(job)
    assert job.batches() <= BATCHES + 5
    assert "WARNING" not in output


@pytest.mark.parametrize(
    ("framework", "options"),
    [
        (HUGGING_FACE, {"workers": 2, "epochs": 2}),
        (HUGGING_FACE, {"workers": 1, "persistent": True}),
        (HUGGING_FACE, {"stream": "the same", "max_steps": 7}),
        (HUGGING_FACE, {"ranks": 3, "max_steps": 5, "subclass": True}),
        ("pytorch_lightning", {"workers": 2, "epochs": 2, "strategy": "ddp", "ranks": 3}),
        (LIGHTNING, {"workers": 1, "persistent": True}),
        (LIGHTNING, {"stream": "the same", "max_steps": 7}),
        (LIGHTNING, {"strategy": "horovod", "max_steps": 5}),
    ],
    ids=str,
)
def test_other_loaders_strategies_and_sizes(tmp_path, unbroken, framework, options):
    job = Job(tmp_path, framework, **options)
    output = job.survive((0, "update", 5, "SIGKILL"))
    assert resumed_steps(output) == [5], output
    assert job.results() == unbroken(job)
    assert ("a stream with no position" in output) == ("stream" in options)
    assert ("has persistent workers" in output) == ("persistent" in options)


def test_the_oldest_transformers_resumes_inside_an_epoch(tmp_path, unbroken):
    if not os.path.isdir(packages := os.path.join(sys.prefix, "oldest-transformers")):
        pytest.skip("needs `make install-extras`")
    job = Job(tmp_path, HUGGING_FACE, 1, packages=packages)
    assert resumed_steps(job.survive((0, "forward", 4, "SIGKILL"), flags=["--checkpoint-every", "0"])) == [1]
    assert job.results() == unbroken(job)


def test_a_model_that_saves_itself_only_on_rank_0_is_saved_by_another(tmp_path, unbroken):
    job = Job(tmp_path, HUGGING_FACE, language_model="whole", subclass=True, epochs=1)
    assert resumed_steps(job.survive((0, "forward", 5, "SIGKILL"))) == [2]
    assert job.results() == unbroken(job)


@pytest.mark.skipif(importlib.util.find_spec("peft") is None, reason="needs peft")
@pytest.mark.parametrize("kind", ["get_peft_model", "add_adapter"])
def test_peft_keeps_all_that_is_trained_and_refuses_another_base(tmp_path, unbroken, kind):
    job = Job(tmp_path, HUGGING_FACE, language_model=kind, epochs=1)
    assert resumed_steps(job.survive((0, "forward", 5, "SIGKILL"))) == [2]
    assert job.results() == unbroken(job)
    assert all((each.path / "adapter_model.safetensors").exists() for each in job.checkpoints())
    assert "holds no frozen weights" in job.run(code=None, base_seed=1)
    job.run("--changed-settings", "new", base_seed=1)


@both
def test_a_job_of_one_rank_resumes_its_own_shuffle_after_an_error(tmp_path, unbroken, framework):
    job = Job(tmp_path, framework, ranks=1, batch=2)
    assert resumed_steps(job.survive((0, "forward", 8, "error"), (0, "forward", 12, "error"))) == [3, 8]
    assert job.results() == unbroken(job)


@both
def test_early_stopping_keeps_its_count_and_its_decision(tmp_path, unbroken, framework):
    job = Job(tmp_path, framework, epochs=20, stops_early=True)
    job.survive((0, "forward", 13, "SIGKILL"))
    assert job.results() == unbroken(job) and (batches := job.batches()) < 50
    assert "which had finished" in job.run()
    assert job.results() == unbroken(job) and job.batches() == batches


@both
def test_soak(tmp_path, unbroken, framework):
    kills, chance = int(os.environ.get("SOAK_KILLS", "3")), random.Random(int(os.environ.get("SOAK_SEED", "0")))
    job = Job(tmp_path, framework, epochs=3 * kills + 3)
    ranks = [0, *(chance.randrange(2) for _ in range(kills - 1))]
    faults = [(rank, "forward", chance.randint(1, 7), "SIGKILL", chance.random() / 50) for rank in ranks]
    output = job.survive(*faults, flags=["--checkpoint-every", "0.02"])  # So some kills come during a write.
    assert job.results() == unbroken(job)
    assert job.batches() <= 5 * job.options["epochs"] + BATCHES_IN_A_STEP * kills, output
    assert sorted(path.name for path in (tmp_path / "saved").iterdir() if not catalog.label_of(path)) == [
        *("lock", "roundel-run.json", "writer-lock")
    ]


@both
def test_signals_and_the_same_command_again(tmp_path, unbroken, framework):
    job = Job(tmp_path, framework)
    faults = [(1, "forward", 3, "SIGTERM"), (0, "forward", 2, "SIGUSR1")]
    job.run(code=143, faults=faults)
    assert job.checkpoints()[0].record["step"] == 2
    job.run("--keep-checkpoints", "9", faults=faults)
    assert [each.record["step"] for each in job.checkpoints()[-2:]] in ([3, 9], [4, 9])
    assert job.results() == unbroken(job)

    batches = job.batches()
    assert "which had finished" in job.run()
    assert job.results() == unbroken(job) and job.batches() == batches
    listing = subprocess.check_output([*HOROVODRUN, "--list-checkpoints", tmp_path / "saved"], text=True)
    assert re.search(r"step 9, .*, 2 ranks, for .*, finished, intact", listing)


@pytest.fixture(scope="module", params=[HUGGING_FACE, LIGHTNING])
def every_step(request, tmp_path_factory):
    """A finished job of two epochs, with a checkpoint of each step and of each epoch's end."""
    job = Job(tmp_path_factory.mktemp("every step"), request.param, epochs=2, schedule="constant")
    assert "WARNING" not in job.run("--checkpoint-every", "0", "--keep-checkpoints", "99")
    assert [each.record["step"] for each in job.checkpoints()] == [1, 2, 3, 3, 4, 5, 6, 6]
    return job


@pytest.fixture
def finished(every_step, tmp_path):
    shutil.copytree(every_step.folder, tmp_path, dirs_exist_ok=True)
    return Job(tmp_path, every_step.framework, **every_step.options)


def test_damage_is_passed_over_and_only_own_files_are_pruned(finished, every_step):
    first, *_, last_step, epoch_end = finished.checkpoints()
    (first.path / "notes.txt").write_text("mine")
    for checkpoint in last_step, epoch_end:
        (checkpoint.path / next(iter(checkpoint.framework_files))).write_bytes(b"damaged")
    output = finished.run()
    assert output.count("is damaged, and is passed over") == 2 and resumed_steps(output) == [5]
    assert finished.results() == every_step.results()
    assert len(finished.checkpoints()) == 2 and os.listdir(first.path) == ["notes.txt"]


def test_a_different_job_is_never_resumed_in_silence(finished):
    before = finished.checkpoints()
    assert "rows would be repeated or skipped" in finished.run(code=None, ranks=1)
    assert re.search("batch_size began as .?4.? and is now .?2", finished.run(code=None, batch=2))
    assert "--changed-settings saved" in finished.run(code=None, rate=0.5)
    assert "finished without training" in finished.run(code=None, words=["another"])
    assert finished.checkpoints() == before
    output = finished.run("--changed-settings", "saved", rate=0.5, epochs=3)
    assert "using the script's new settings: length." in output and "keeping the checkpoint's values" in output
    assert finished.checkpoints()[-1].record["step"] == 9


def test_an_added_warm_up_is_a_new_schedule(tmp_path):
    job = Job(tmp_path, HUGGING_FACE, 1, epochs=1)
    job.run()
    output = job.run("--changed-settings", "new", epochs=2, warm_up=4)
    assert "warmup_steps began as 0 and is now 4" in output and resumed_steps(output) == [3]


def test_starting_elsewhere(finished, every_step):
    old = finished.checkpoints()
    assert resumed_steps(finished.run("--resume-from", old[4].path)) == [4]
    assert finished.results() == every_step.results()
    assert "taking only the weights" in finished.run("--weights-from", old[-1].path, ranks=1, epochs=1)
    assert finished.results()[0][0]["values"]["_extra_state"] == 15
    assert not resumed_steps(finished.run("--start-afresh"))
    assert finished.results() == every_step.results() and finished.checkpoints()[: len(old)] == old


def test_the_scripts_own_checkpoint_wins_and_a_restart_goes_on_from_there(finished, tmp_path):
    """The checkpoint is one of Roundel's, so this also shows that the framework alone opens it."""
    own = finished.for_the_framework(finished.checkpoints()[0])
    plain, broken = Job(tmp_path / "plain", finished.framework, **finished.options, own_checkpoint=own), finished
    plain.run(keeps=False)
    assert plain.batches() == 8
    output = broken.run("--max-restarts", "1", own_checkpoint=own, faults=[None, (0, "forward", 3, "SIGKILL")])
    assert "the script names its own checkpoint" in output and resumed_steps(output) == [2]
    assert broken.results() == plain.results()


@both
def test_several_calls_are_not_taken_for_each_other(tmp_path, unbroken, framework):
    job = Job(tmp_path, framework, folds=[0, 1], epochs=1)
    assert resumed_steps(job.survive((1, "forward", 8, "SIGKILL"))) == [3, 1]
    assert job.results() == unbroken(job)
    assert "trainer.checkpoint_name" in job.run(code=None, folds=[1])


@both
def test_a_trainer_that_follows_an_elastic_state_keeps_its_own_checkpoints(tmp_path, unbroken, framework):
    job = Job(tmp_path, framework, state_first=True, epochs=1)
    assert resumed_steps(job.survive((1, "forward", 4, "SIGKILL"))) == [0, 1]
    assert job.results() == unbroken(job)


def test_a_stream_that_gives_other_rows_is_refused(tmp_path):
    job = Job(tmp_path, LIGHTNING, stream="new each time")
    output = job.run("--max-restarts", "1", code=None, faults=[(1, "forward", 5, "SIGKILL")])
    assert output.index("a stream with no position") < output.index("rows could be repeated or skipped")
    assert job.batches() <= 6


@pytest.mark.parametrize(
    ("options", "fault", "reason"),
    [
        ({"strategy": "sharded"}, (0, "forward", 8, "SIGKILL"), "no rank has all of the sharded state"),
        ({"hook_draws": True}, (1, "update", 5, "SIGKILL"), "between an update and the end of its step"),
        ({"hook_shrinks": True}, (0, "epoch end", 1, "SIGKILL"), "a hook has changed the weights"),
    ],
    ids=["sharded", "a hook draws numbers", "a hook changes weights"],
)
def test_a_survivor_that_lacks_something_goes_back_and_says_so(tmp_path, unbroken, options, fault, reason):
    job = Job(tmp_path, LIGHTNING, epochs=2, **options)
    output = job.run("--max-restarts", "2", faults=[(0, "forward", 1, "SIGTERM"), fault])
    assert reason in output and resumed_steps(output) in ([1, 1], [2, 2]), output
    assert job.results() == unbroken(job)


def test_the_last_finite_weights_are_kept(tmp_path):
    job = Job(tmp_path, HUGGING_FACE, epochs=2)
    job.run("--checkpoint-every", "0", "--keep-checkpoints", "1", nan_from=5)
    assert [(each.record["step"], each.is_finite) for each in job.checkpoints()] == [(2, True), (6, False)]


def test_what_cannot_be_honoured_is_refused(tmp_path):
    job = Job(tmp_path, LIGHTNING, ranks=1, epochs=1)
    assert "--keep-best needs an elastic state" in job.run("--keep-best", "loss:min", code=None)
    job.run()
    (file := job.checkpoints()[-1].path / "lightning.ckpt").chmod(0o666)
    assert "can run any code" in job.run(code=None)
    file.symlink_to(file.rename(tmp_path / "elsewhere"))
    assert "can run any code" in job.run(code=None)
