"""What a folder of checkpoints keeps and removes, and which folders are refused."""

import subprocess

import pytest
from checkpoint_jobs import (
    WRITES_EVERY_COMMIT,
    checkpoints,
    contents,
    counting,
    first_step,
    output_of,
    run,
    saved_steps,
    start,
)

from ranks import HOROVODRUN, run_script
from waiting import wait_until

TURNS_NAN = """
def after_commit(state):
    if state.step == 3 and once("nan"):
        model.weight.data[0, 0] = float(sys.argv[2])
"""


@pytest.mark.parametrize(
    ("flags", "kept"), [("", [4, 5]), ("--keep-checkpoints 1", [5]), ("--keep-checkpoints 3", [3, 4, 5])]
)
def test_the_newest_are_kept(tmp_path, flags, kept):
    run(tmp_path, counting(WRITES_EVERY_COMMIT), 5, flags=flags)
    assert saved_steps(tmp_path) == kept


@pytest.mark.parametrize("value", ["nan", "inf"])
def test_the_last_finite_weights_are_kept_and_resumed(tmp_path, value):
    source = counting(WRITES_EVERY_COMMIT, TURNS_NAN)
    run(tmp_path, source, 8, value, flags="--no-checks")
    assert saved_steps(tmp_path) == [3, 7, 8]
    output = run(tmp_path, source, 8, value)
    assert first_step(output) == 3 and output.count("NaN or infinite weights, and is passed over") == 2
    assert [path.name for path in checkpoints(tmp_path)] == ["checkpoint-0002-00000004", "checkpoint-0002-00000005"]


def test_a_folder_with_no_finite_weights_is_refused(tmp_path):
    run(tmp_path, counting(TURNS_NAN), 5, "nan", flags="--no-checks")
    assert "Pass --start-afresh" in run(tmp_path, counting(TURNS_NAN), 5, "nan", fails=True)


LOSSES = """
values = {"loss": 0.0}
def before_commit(state):
    state.loss = [5, 2, 2, float("nan"), 6, 3, 4, 1, 5, 5][state.step - 1]
"""


@pytest.mark.parametrize(
    ("direction", "kept"), [("min", [[2, 6], [2, 7], [8, 10]]), ("max", [[5, 6], [5, 7], [5, 10]])]
)
def test_the_best_is_kept_across_resumes(tmp_path, direction, kept):
    for steps, expected in zip([6, 7, 10], kept, strict=True):
        run(tmp_path, counting(LOSSES), steps, flags=f"--keep-checkpoints 1 --keep-best loss:{direction}")
        assert saved_steps(tmp_path) == expected


def test_the_best_is_kept_when_another_rank_writes_slowly(tmp_path):
    slow = """
    values = {"loss": None}
    flush = os.fsync
    def before_commit(state):
        state.loss = state.step
        os.kill(os.getpid(), signal.SIGUSR1)
        if hvd.rank() == 1:
            os.fsync = lambda descriptor: (time.sleep(0.1), flush(descriptor))
    """
    output = run(tmp_path, counting(slow), 4, ranks=2, flags="--keep-best loss:min")
    assert saved_steps(tmp_path) == [1, 3, 4] and "no checkpoint was written" not in output


def test_a_users_folders_and_files_are_left_alone(tmp_path):
    run(tmp_path, counting(WRITES_EVERY_COMMIT), 2)
    first, second = checkpoints(tmp_path)
    names = ["checkpoint-1-100/model.pt", "checkpoint-0000-00000001/model.pt", "checkpoint-0000-00000002.partial/notes"]
    names += [
        "removing/notes",
        "state-dict.pt",
        "state-of-the-art/notes",
        f"{first.name}/notes",
        f"{second.name}/.notes",
    ]
    users = [tmp_path / "saved" / name for name in names]
    for path in users:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert first_step(run(tmp_path, counting(WRITES_EVERY_COMMIT), 5)) == 2
    assert saved_steps(tmp_path) == [4, 5] and {path.read_text() for path in users} == {"mine"}


def test_leftovers_are_removed_and_do_not_stop_the_pruning(tmp_path):
    names = ["checkpoint-0000-00000001.removing/.nfs0001", "checkpoint-0000-00000001.removing/rank-0.pt"]
    names += ["checkpoint-0000-00000002.removing/rank-0.json", "checkpoint-0000-00000003.partial/rank-0.pt.0.writing"]
    for name in names:
        (tmp_path / "saved" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "saved" / name).touch()
    assert "WARNING" not in run(tmp_path, counting(WRITES_EVERY_COMMIT), 4)
    assert saved_steps(tmp_path) == [3, 4]
    assert sorted((tmp_path / "saved").glob("checkpoint-0000*/*")) == [tmp_path / "saved" / names[0]]
    assert len(list((tmp_path / "saved").glob("checkpoint-*"))) == 3


@pytest.mark.parametrize("flags", ["", "--start-afresh"], ids=["first run", "later run"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(tmp_path, flags):
    run(tmp_path, counting(WRITES_EVERY_COMMIT), 2, ranks=2, flags=flags)
    older, newer = checkpoints(tmp_path)
    data = bytearray((newer / "rank-1.pt").read_bytes())
    data[len(data) // 2] ^= 1
    (newer / "rank-1.pt").write_bytes(data)
    output = run(tmp_path, counting(), 2, ranks=2)
    assert f"{newer} is damaged" in output and f"resuming from {older}" in output
    for receipt in (tmp_path / "saved").glob("*/rank-*.json"):
        receipt.write_text("")
    assert "Every checkpoint in" in run(tmp_path, counting(), 2, fails=True)
    assert first_step(run(tmp_path, counting(), 2, flags="--start-afresh")) == 0


def test_another_model_or_a_later_format_is_refused_and_left_alone(tmp_path):
    run(tmp_path, counting(), 1)
    before = contents(tmp_path)
    output = run(tmp_path, counting().replace("Linear(2, 2)", "Linear(2, 3)"), 2, fails=True)
    assert "does not fit this script's state" in output and "weight" in output and contents(tmp_path) == before
    (checkpoints(tmp_path)[-1] / "rank-0.json").write_text('{"version": 3}')
    assert "from a later Roundel" in run(tmp_path, counting(), 2, fails=True)


def test_two_jobs_cannot_share_a_folder(tmp_path):
    second = tmp_path / "second"
    second.mkdir()
    (second / "saved").symlink_to(tmp_path / "saved")
    with start(tmp_path, counting("def after_commit(state): time.sleep(0.1)"), 10**6) as first:
        wait_until(lambda: "starts at" in output_of(tmp_path))
        assert "Another running job uses" in run(second, counting(), 1, fails=True) and first.poll() is None


def test_a_folder_that_cannot_take_a_checkpoint_is_refused_before_training(tmp_path):
    no_renames = """
    def refuse(*arguments, **options):
        raise OSError(95, "Operation not supported")
    if hvd.rank() == 0:
        os.rename = refuse
    """
    output = run(tmp_path, counting(no_renames), 1, ranks=2, fails=True)
    assert "Checkpoints cannot be kept in" in output and "not supported" in output and "starts at" not in output
    assert [path.name for path in (tmp_path / "saved").iterdir()] == ["lock"]


def test_a_url_is_refused_and_a_tilde_is_the_home_folder(tmp_path):
    output = run(tmp_path, counting(), 1, flags="--checkpoint-dir store://bucket/run", fails=True)
    assert "no URL" in output
    code, output = run_script(tmp_path, "hvd.init()", 0, ROUNDEL_CHECKPOINT_DIR="store://bucket/run")
    assert code and "no URL" in output and not (tmp_path / "store:").exists()
    run(tmp_path, counting(), 1, flags="--checkpoint-dir ~/saved", variables={"HOME": str(tmp_path / "home")})
    assert saved_steps(tmp_path / "home") == [1]


def test_a_failed_write_is_a_warning_unless_it_is_the_last(tmp_path):
    full_disk = """
    import resource
    def after_commit(state):
        state._committer.checkpointer._writer.wait()
        limit = 100 if state.step != 2 else resource.RLIM_INFINITY
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    """
    output = run(tmp_path, counting(WRITES_EVERY_COMMIT, full_disk), 4, fails=True)
    assert "no checkpoint was written" in output and "The last commit could not be written" in output
    assert "File too large" in output and saved_steps(tmp_path) == [1, 3]
    assert not list((tmp_path / "saved").glob("*.partial/*"))


@pytest.mark.parametrize(
    ("source", "flags", "reason"),
    [
        ("", "", "never called a function under hvd.elastic.run"),
        ("hvd.elastic.run(lambda state: None)(hvd.elastic.TorchState())", "", "no state.commit() saved"),
        (counting("values = {'loss': 0.0}"), "--keep-best loss:min", "no commit had a new number in state.loss"),
    ],
    ids=["no run", "no commit", "no best"],
)
def test_a_flag_that_kept_nothing_is_reported_once(tmp_path, source, flags, reason):
    assert run(tmp_path, source, 2, ranks=2, flags=flags).count(reason) == 1


@pytest.mark.parametrize(
    "start", ["hvd.init(); hvd.DistributedOptimizer(optimizer)", "torch.distributed.init_process_group('gloo')"]
)
def test_a_script_that_keeps_no_checkpoints_is_told_so_before_it_is_killed(tmp_path, start):
    body = f"""
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 1.0)
        {start}
        optimizer.step()
        optimizer.step()
        if os.environ["RANK"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)
    """
    code, output = run_script(tmp_path, body, 2, ["--checkpoint-dir", "saved"])
    assert code and output.count("--checkpoint-dir keeps none of these steps") == 1, output


def test_a_flag_is_reported_if_the_job_has_no_folder_or_no_roundel(tmp_path):
    code, output = run_script(tmp_path, "hvd.init()", 2, ["--checkpoint-every", "60"])
    assert code == 0 and output.count("--checkpoint-every needs a --checkpoint-dir") == 1
    command = [*HOROVODRUN, "-np", "1", "--checkpoint-dir", tmp_path / "saved", "true"]
    assert "kept nothing" in subprocess.run(command, capture_output=True, text=True, check=True).stderr


def test_keep_best_needs_a_number_in_the_state(tmp_path):
    output = run(tmp_path, counting(), 1, flags="--keep-best loss:min", fails=True)
    assert "needs state.loss to be a number" in output and "starts at" not in output
