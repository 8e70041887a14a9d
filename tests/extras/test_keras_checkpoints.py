"""A Keras job resumes from its checkpoint folder."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from keras_jobs import JAX, KERAS2, TENSORFLOW, TORCH

import warm_python
from ranks import HOROVODRUN

HERE = Path(__file__).parent


def launch(folder, flags, *script, job=TORCH, succeeds=True):
    command = [*HOROVODRUN, *flags.split(), *warm_python.command(), HERE / script[0], *script[1:]]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | job.variables, capture_output=True, text=True, timeout=380
    )
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout + done.stderr


def step(folder, *arguments, flags="", ranks=1, **options):
    flags = f"-np {ranks} --checkpoint-dir saved {flags}"
    return launch(folder, flags, "keras_stepper.py", *arguments, **options)


def report(output, name):
    return json.loads(re.search(rf"{name} (\{{.*\}})", output)[1])


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder / "saved", report(step(folder), "END")


@pytest.fixture
def finished(finished_run, tmp_path):
    """It puts the checkpoints of a finished job into the test's folder, and gives that job's last report."""
    shutil.copytree(finished_run[0], tmp_path / "saved")
    return finished_run[1]


@pytest.mark.parametrize(
    "job", [TORCH, *(pytest.param(job, marks=pytest.mark.slow) for job in (TENSORFLOW, JAX, KERAS2))], ids=str
)
def test_a_resumed_fit_has_the_batches_metrics_and_bits_of_one_that_never_stopped(tmp_path, job):
    first, second = (
        launch(tmp_path, "-np 2 --checkpoint-dir saved", "keras_resumable.py", mode, job=job)
        for mode in ("interrupt", "resume")
    )
    interrupted = re.findall(r"interrupted (\S+)", first)
    assert len(interrupted) == 12 and second.count("resuming from") == 6
    assert sorted(re.findall(r"resumed (\S+) to the same bits", second)) == sorted(interrupted), second


def test_a_new_rate_is_used_and_reported(tmp_path, finished):
    output = step(tmp_path, "--steps", "3", "--options", '{"learning_rate": 0.25, "beta_1": 0.5}')
    assert report(output, "START") == finished | {"rate": 0.25}
    assert "learning_rate began as 0.1 and is now 0.25" in output and "beta_1 began as 0.9 and is now 0.5" in output


def test_a_reset_callback_that_restores_keeps_what_was_resumed_on_more_ranks(tmp_path, finished):
    assert report(step(tmp_path, "--steps", "3", ranks=2), "START") == finished


def test_another_optimizer_is_refused(tmp_path, finished):
    output = step(tmp_path, "--steps", "3", "--optimizer", "Adamax", succeeds=False)
    assert "began as 'Adam' and is now 'Adamax'" in output


@pytest.mark.slow
def test_a_new_rate_is_refused_once_training_has_changed_the_old_one(tmp_path):
    step(tmp_path, "--halves-rate")
    output = step(tmp_path, "--steps", "3", "--options", '{"learning_rate": 0.25}', succeeds=False)
    assert "(the checkpoint has 0.025)" in output and "--changed-settings new" in output


def test_a_finished_run_is_not_another_commands_result(tmp_path, finished):
    assert "finished without training" in step(tmp_path, "--label", "other", succeeds=False)


def test_weights_from_leaves_the_optimizer_fresh(tmp_path, finished):
    (tmp_path / "saved").rename(tmp_path / "earlier")
    (checkpoint,) = (tmp_path / "earlier").glob("checkpoint-*")
    output = step(tmp_path, "--optimizer", "RMSprop", flags=f"--weights-from {checkpoint}")
    assert report(output, "START") == finished | {"step": 0, "moments": 0}


def test_nan_weights_do_not_displace_the_last_finite_checkpoint(tmp_path, finished):
    step(tmp_path, "--steps", "7", "--nan-from", "2", flags="--checkpoint-every 0")
    assert report(step(tmp_path, "--steps", "3"), "START") == finished


def test_a_folder_from_before_checkpoints_had_records_resumes(tmp_path):
    """Commit f69800a ran keras_stepper.py on two ranks to write the sample, and the reports after 2 and 4 steps."""
    shutil.copytree(HERE / "keras_old_checkpoints" / "saved", tmp_path / "saved")
    at_two, at_four = json.loads((HERE / "keras_old_checkpoints" / "reports.json").read_text())
    output = step(tmp_path, "--steps", "4", ranks=2)
    assert report(output, "START")["step"] == 2 and report(output, "START")["weights"] == at_two["weights"]
    assert report(output, "END")["weights"] == pytest.approx(at_four["weights"], abs=1e-5)  # Processors round apart.


LISTED_VARIABLES = """
import sys, tensorflow as tf, horovod.tensorflow as hvd
hvd.init()
weight, rate, own = tf.Variable([1.0]), tf.Variable(float(sys.argv[1]), False), tf.Variable([0.0], False)

@hvd.elastic.run
def train(state):
    weight.assign_add([rate])
    own.assign_add([1.0 + hvd.rank()])
    state.commit()

train(hvd.elastic.TensorFlowState([weight, rate, own]))
print("rank", hvd.rank(), "has", weight.numpy()[0], own.numpy()[0])
"""


@pytest.mark.slow
def test_a_list_of_variables_resumes_with_a_new_rate_and_each_ranks_own_values(tmp_path):
    script = tmp_path / "listed.py"
    script.write_text(LISTED_VARIABLES)
    launch(tmp_path, "-np 2 --checkpoint-dir saved", script, "0.5", job=TENSORFLOW)
    output = launch(tmp_path, "-np 2 --checkpoint-dir saved", script, "0.25", job=TENSORFLOW)
    assert "rank 0 has 1.75 2.0" in output and "rank 1 has 1.75 4.0" in output
    assert "state.variables[1] began as 0.5 and is now 0.25" in output
