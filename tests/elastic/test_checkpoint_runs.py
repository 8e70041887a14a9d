"""Which checkpoint a job starts from: new runs, finished runs, and the several states of one script."""

import re
import subprocess
import sys

import pytest
from checkpoint_jobs import WRITES_EVERY_COMMIT, checkpoints, contents, counting, first_step, run, saved_steps

from ranks import HOROVODRUN

FAILS_ONCE = """
def after_commit(state):
    if state.step == 5 and once("failed"):
        raise RuntimeError("a bad batch")
"""


def starts(output):
    return [(int(step), weights) for step, weights in re.findall(r"starts at step (\d+) with (\S+)", output)]


@pytest.mark.parametrize("flag", ["--start-afresh", "--resume-from", "--weights-from"])
def test_a_new_run_leaves_the_old_one_alone_and_outlasts_restarts(tmp_path, flag):
    output = run(tmp_path, counting(), 3)
    initial, trained = starts(output)[0][1], re.search(r"ends with (\S+)", output)[1]
    run(tmp_path, counting(), 4)
    chosen, before = checkpoints(tmp_path)[0], contents(tmp_path)

    flags = f"--max-restarts 1 {flag} {'' if flag == '--start-afresh' else chosen}"
    first, restarted = starts(run(tmp_path, counting(WRITES_EVERY_COMMIT, FAILS_ONCE), 7, flags=flags))
    assert (
        first == {"--start-afresh": (0, initial), "--resume-from": (3, trained), "--weights-from": (0, trained)}[flag]
    )
    assert restarted[0] == 5 and saved_steps(tmp_path) == [3, 4, 6, 7]
    assert before.items() <= contents(tmp_path).items()
    assert first_step(run(tmp_path, counting(), 8)) == 7
    assert starts(run(tmp_path, counting(), 8, flags=flags)) == [first]  # A new launch is no restart.


def test_a_run_that_has_no_checkpoint_yet_starts_from_its_source_again(tmp_path):
    run(tmp_path, counting(WRITES_EVERY_COMMIT), 2)
    killed = counting("def before_commit(state): die()")
    run(tmp_path, killed, 3, flags=f"--resume-from {checkpoints(tmp_path)[0]}", fails=True)
    assert first_step(run(tmp_path, counting(), 3)) == 1


def test_weights_from_another_folder_fit_a_state_with_other_values(tmp_path):
    trained = re.search(r"ends with (\S+)", run(tmp_path, counting("values = {'old': 1}"), 2))[1]
    source = counting("values = {'new': 1}").replace("optim.Adam", "optim.SGD")
    flags = f"--checkpoint-dir other --weights-from {checkpoints(tmp_path)[0]}"
    assert starts(run(tmp_path, source, 1, ranks=2, flags=flags)) == [(0, trained)] * 2


def test_a_refused_job_leaves_the_folder_in_its_run(tmp_path):
    run(tmp_path, counting(WRITES_EVERY_COMMIT), 2)
    assert "is not a checkpoint" in run(tmp_path, counting(), 3, flags="--resume-from saved", fails=True)
    changed = counting().replace("0.01)", "0.01, amsgrad=True)")
    assert "amsgrad" in run(tmp_path, changed, 3, flags=f"--resume-from {checkpoints(tmp_path)[0]}", fails=True)
    assert "Give one of them" in run(tmp_path, counting(), 3, flags="--start-afresh --weights-from x", fails=True)
    assert first_step(run(tmp_path, counting(), 3)) == 2


def test_a_finished_run_is_the_result_of_its_own_command_only(tmp_path):
    run(tmp_path, counting(), 2, "cats", ranks=2)
    assert "which had finished" in run(tmp_path, counting(), 2, "cats", ranks=2)
    output = run(tmp_path, counting(), 2, "dogs", ranks=2, fails=True)
    assert "that of `job.py 2 cats`" in output and "ends with" not in output
    named = f"--checkpoint-dir other --resume-from {checkpoints(tmp_path)[-1]}"
    assert "ends with" in run(tmp_path, counting(), 2, "dogs", flags=named)
    output = run(tmp_path, counting(), 3, "cats", ranks=2)
    assert first_step(output) == 2 and "by `job.py 2 cats`" in output


def test_a_commit_without_training_does_not_make_a_result_another_commands(tmp_path):
    source = counting().replace("    while", "    state.commit()\n    while")
    run(tmp_path, source, 2, "cats")
    for _ in range(2):
        assert "that of `job.py 2 cats`" in run(tmp_path, source, 2, "dogs", fails=True)


# It runs the folds from FIRST up to END, and fails in the fold STOP. `process` differs in each job.
FOLDS = """
process = os.getpid()

@hvd.elastic.run
def train(state):
    while len(state.trained_on) < 2:
        state.trained_on.append(fold)
        state.commit()
        if os.environ.get("STOP") == str(fold):
            raise RuntimeError("preempted")

for fold in range(int(os.environ.get("FIRST", 0)), int(os.environ.get("END", 3))):
    state = hvd.elastic.TorchState(trained_on=[])
    state.checkpoint_name = %s
    train(state)
    print("fold", fold, "has", state.trained_on)
"""


def assert_folds(output, folds):
    assert re.findall(r"fold (\d) has (.*)", output) == [(f"{fold}", f"{[fold, fold]}") for fold in folds]


def test_named_folds_may_be_skipped(tmp_path):
    source = FOLDS % "f'fold-{fold}'"
    run(tmp_path, source, variables={"STOP": "1"}, fails=True)
    output = run(tmp_path, source, variables={"FIRST": "1"})
    assert_folds(output, [1, 2])
    assert output.count("resuming from") == output.count("saved/state-fold-1/") == 1


def test_unnamed_folds_resume_when_none_is_skipped(tmp_path):
    run(tmp_path, FOLDS % None, variables={"STOP": "1"}, fails=True)
    for resumed in 2, 3:
        output = run(tmp_path, FOLDS % None)
        assert_folds(output, [0, 1, 2])
        assert output.count("resuming from") == resumed


@pytest.mark.parametrize("first_job", [{"STOP": "1"}, {"END": "1"}], ids=["in the next fold", "between two folds"])
def test_unnamed_folds_that_are_skipped_are_refused(tmp_path, first_job):
    run(tmp_path, FOLDS % None, variables=first_job, fails="STOP" in first_job)
    output = run(tmp_path, FOLDS % None, variables={"FIRST": "1", "END": "2"}, fails=True)
    assert "Give each state a name" in output
    assert_folds(output, [])
    assert_folds(run(tmp_path, FOLDS % "fold + 1", variables={"FIRST": "1"}), [1, 2])


def test_a_name_cannot_be_an_unnamed_states_number(tmp_path):
    output = run(tmp_path, FOLDS % "[1, None][fold]", fails=True)
    assert "Name both" in output
    assert_folds(output, [0])


def test_a_new_start_covers_the_folds_that_it_did_not_reach(tmp_path):
    run(tmp_path, FOLDS % None)
    run(tmp_path, FOLDS % None, flags="--start-afresh", variables={"STOP": "0"}, fails=True)
    assert run(tmp_path, FOLDS % None).count("resuming from") == 1


def test_the_list_has_each_checkpoints_record_and_health(tmp_path):
    def listed():
        return subprocess.run([*HOROVODRUN, "--list-checkpoints", tmp_path / "saved"], capture_output=True, text=True)

    assert listed().returncode and "holds no checkpoint" in listed().stderr
    turns_nan = "def after_commit(state): state.step == 3 and model.weight.data.fill_(float('nan'))"
    run(tmp_path, counting(WRITES_EVERY_COMMIT, turns_nan), 4, ranks=2, flags="--no-checks --keep-checkpoints 3")
    (checkpoints(tmp_path)[0] / "rank-1.pt").write_bytes(b"")
    lines = listed().stdout.splitlines()
    assert lines[0] == "first run: job.py 4" and "    state.optimizer.param_groups[0].lr = 0.01" in lines
    assert [re.sub(r"\d{4}-\d\d-\d\dT\S+", "TIME,", line) for line in lines[-3:]] == [
        "  checkpoint-0001-00000002  step 2, TIME, 2 ranks, DAMAGED: rank-1.pt does not match rank-1.json",
        "  checkpoint-0001-00000003  step 3, TIME, 2 ranks, intact",
        "  checkpoint-0001-00000004  step 4, TIME, 2 ranks, finished, WEIGHTS NOT FINITE",
    ]


def test_horovod_run_takes_the_same_options(tmp_path):
    source = """if True:
    import dataclasses, pathlib, pytest, horovod

    @dataclasses.dataclass
    class Pet:
        name: str

    def main(name, steps):
        import horovod.torch as hvd
        hvd.init()

        @hvd.elastic.run
        def train(state):
            first = len(state.seen)
            while len(state.seen) < steps:
                state.seen.append(Pet(name))
                state.loss = len(state.seen)
                state.commit()
            return first, state.seen

        return train(hvd.elastic.TorchState(seen=[], loss=None))

    saved = pathlib.Path("saved")
    options = {"checkpoint_dir": saved, "keep_checkpoints": 1, "keep_best": "loss:min", "grace_seconds": 9}
    assert horovod.run(main, ("cat", 3), checkpoint_every=0, **options) == [(0, [Pet("cat")] * 3)]
    best, last = sorted(saved.glob("checkpoint-*"))
    with pytest.raises(RuntimeError, match="finished without training"):
        horovod.run(main, ("dog", 3), **options)
    assert horovod.run(main, ("dog", 2), resume_from=best, **options) == [(1, [Pet("cat"), Pet("dog")])]
    with pytest.raises(ValueError, match="Give one of them"):
        horovod.run(main, start_afresh=True, weights_from=best, **options)
    with pytest.raises(ValueError, match="changed_settings"):
        horovod.run(main, changed_settings="both", **options)
    with pytest.raises(ValueError, match="no URL"):
        horovod.run(main, checkpoint_dir="store://bucket")
    """
    subprocess.run([sys.executable, "-c", source], cwd=tmp_path, check=True, timeout=300)
