"""A job that is stopped as a whole resumes from its checkpoint folder. SOAK_KILLS and SOAK_SEED change the soak."""

import contextlib
import json
import os
import random
import re
import shutil
import subprocess
import time

import pytest
import resumable
import torch

import warm_python
from ranks import HOROVODRUN, run_script
from waiting import wait_until


@contextlib.contextmanager
def started(folder, ranks=2, flags=(), prefix=(), **options):
    flags = ["-np", str(ranks), "--checkpoint-dir", "saved", *flags]
    with open(folder / "output", "w") as output:
        job = subprocess.Popen(
            [*prefix, *HOROVODRUN, *flags, *warm_python.command(), resumable.__file__, json.dumps(options)],
            cwd=folder,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=output,
            stderr=output,
        )
    try:
        yield job
    finally:
        job.kill()
        job.wait()


def run(folder, *arguments, fails=False, **options):
    with started(folder, *arguments, **options) as job:
        code = job.wait(120)
    output = (folder / "output").read_text()
    assert bool(code) == fails, output
    return output


def first_step(output):
    return int(re.search(r"starts at step (\d+)", output)[1])


def result_of(folder):
    return torch.load(folder / "result.pt", weights_only=True)


def finished(folder):
    return sorted(each for each in (folder / "saved").glob("checkpoint-*") if not each.suffix)


def contents(folder):
    return {each: each.read_bytes() for each in (folder / "saved").glob("checkpoint-*/*")}


def audit_samples(folder):
    result = result_of(folder)
    tally = result["model"]["tally"]
    assert tally.min() >= result["epoch"] and tally.sum() == result["epoch"] * resumable.SAMPLES + result["padding"]
    assert {each["step"].item() for each in result["optimizer"]["optimizer"]["state"].values()} == {result["step"]}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run(folder := tmp_path_factory.mktemp("unbroken"), flags=["--checkpoint-every", "0"])
    return folder


@pytest.mark.parametrize(
    ("options", "resumed_at"),
    [
        ({"stop_at": 5}, 6),
        ({"stop_at": 11, "sharded": True}, 12),
        ({"stop_at": 17, "who": 1}, 18),
        ({"stop_at": 9, "commit_every": 4}, 8),
    ],
    ids=["mid-epoch", "sharded, at an epoch's end", "one rank", "no commit follows"],
)
def test_a_job_resumed_after_sigterm_has_the_bits_of_one_that_never_stopped(tmp_path, unbroken, options, resumed_at):
    run(tmp_path, how="SIGTERM", fails=True, **options)
    assert first_step(run(tmp_path, sharded=options.get("sharded", False))) == resumed_at
    ours, expected = result_of(tmp_path), result_of(unbroken)
    torch.testing.assert_close(ours["model"], expected["model"], rtol=0, atol=0)
    audit_samples(tmp_path)


def test_random_numbers_in_loader_processes_repeat_after_a_resume(tmp_path, tmp_path_factory):
    run(unbroken := tmp_path_factory.mktemp("loaders"), loaders=2)
    run(tmp_path, how="SIGTERM", stop_at=4, loaders=2, fails=True)
    assert first_step(run(tmp_path, loaders=2)) == 5
    torch.testing.assert_close(result_of(tmp_path)["model"], result_of(unbroken)["model"], rtol=0, atol=0)


@pytest.mark.parametrize(("before", "after"), [(True, False), (False, True)], ids=["sharded first", "sharded second"])
def test_another_number_of_ranks_and_another_sharding(tmp_path, before, after):
    run(tmp_path, 3, how="SIGTERM", stop_at=3, sharded=before, width=2**14, fails=True)
    output = run(tmp_path, 2, sharded=after, width=2**14)
    assert first_step(output) == 4 and "only the first 2 keep their own noise" in output
    audit_samples(tmp_path)


def test_an_elastic_job_writes_after_a_loss(tmp_path):
    flags = ["--min-np", "1", "-H", "127.0.0.1:1,127.0.0.2:1,127.0.0.3:1"]
    assert "starts at step 3 on 2" in run(tmp_path, 3, flags, epochs=1, stop_at=3, who=2, sharded=True)
    assert first_step(run(tmp_path, 1)) == 11
    audit_samples(tmp_path)


def test_a_warning_signal_writes_a_checkpoint_and_training_goes_on(tmp_path):
    run(tmp_path, how="SIGUSR1", stop_at=5, who=0)
    steps = [torch.load(each / "rank-0.pt", weights_only=True)["values"]["step"] for each in finished(tmp_path)]
    assert steps == [6, 24]


def test_plain_pytorch_opens_a_checkpoint_and_two_are_kept(unbroken):
    assert len(finished(unbroken)) == 2
    saved = torch.load(finished(unbroken)[-1] / "rank-0.pt", weights_only=True)
    assert saved["version"] == 1 and "roundel.pickled" not in repr(saved)
    torch.testing.assert_close(saved["values"]["model"], result_of(unbroken)["model"])


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(tmp_path, unbroken):
    shutil.copytree(unbroken / "saved", tmp_path / "saved")
    older, newer = finished(tmp_path)
    data = bytearray((newer / "rank-1.pt").read_bytes())
    data[len(data) // 2] ^= 1
    (newer / "rank-1.pt").write_bytes(data)
    output = run(tmp_path)
    assert f"{newer} is damaged" in output and f"resuming from {older}" in output
    audit_samples(tmp_path)
    for each in finished(tmp_path):
        (each / "rank-0.json").write_text("")
    assert "Every checkpoint in" in run(tmp_path, fails=True)


def test_another_model_or_a_later_format_is_refused_and_left_alone(tmp_path, unbroken):
    shutil.copytree(unbroken / "saved", tmp_path / "saved")
    before = contents(tmp_path)
    output = run(tmp_path, width=9, fails=True)
    assert "does not fit this script's state" in output and "0.weight" in output and contents(tmp_path) == before
    (finished(tmp_path)[-1] / "rank-0.json").write_text('{"version": 2}')
    assert "from a later Roundel" in run(tmp_path, fails=True)


def test_two_jobs_cannot_share_a_folder(tmp_path):
    (second := tmp_path / "second").mkdir()
    (second / "saved").symlink_to(tmp_path / "saved")
    with started(tmp_path, 1, epochs=10**6, pause=0.1) as first:
        wait_until(lambda: "starts at" in (tmp_path / "output").read_text())
        assert "Another running job uses" in run(second, 1, fails=True) and first.poll() is None


def test_a_full_disk_leaves_the_checkpoint_before(tmp_path):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    body = """
    hvd.init()
    subprocess.run("mount -t tmpfs -o size=1m tmpfs saved".split(), check=True)
    state = hvd.elastic.TorchState(values=torch.ones(1))

    @hvd.elastic.run
    def train(state, size):
        state.values = torch.ones(size)
        state.commit()

    train(state, 10)
    train(state, 10**6)
    print([torch.load(each)["values"]["values"].numel() for each in pathlib.Path("saved").glob("*/rank-0.pt*")])
    """
    (tmp_path / "saved").mkdir()
    lines = "\n".join(line[4:] for line in body.splitlines())
    (tmp_path / "job.py").write_text(f"import pathlib, subprocess, torch, horovod.torch as hvd\n{lines}")
    command = ["unshare", "--mount", *warm_python.command(), "job.py"]
    variables = os.environ | {"ROUNDEL_CHECKPOINT_DIR": "saved"}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=120)
    assert done.stdout == "[10]\n" and "No space left on device" in done.stderr, done.stderr


def test_a_users_own_objects_handlers_and_states(tmp_path):
    body = """
    import fractions
    from horovod.torch.elastic.state import StateHandler, get_handler_registry, set_handler_registry
    hvd.init()

    class Counter:
        count = 0

    class CounterHandler(StateHandler):
        def save(self): self.saved = self.value.count
        def restore(self): self.value.count = self.saved
        def sync(self): pass

    class Own(hvd.elastic.State):
        count = 0
        def save(self): pass
        def sync(self): pass
        def state_dict(self): return {"count": self.count}
        def load_state_dict(self, saved): self.count = saved["count"]

    @hvd.elastic.run
    def add(state):
        state.counter.count += hvd.rank() + 1
        state.own += 10 * hvd.rank()
        state.third += fractions.Fraction(1, 3)
        state.commit()

    @hvd.elastic.run
    def count(state):
        state.count += 1
        state.commit()

    set_handler_registry([(Counter, CounterHandler), *get_handler_registry()])
    add(first := hvd.elastic.TorchState(counter=Counter(), own=hvd.elastic.PerRank(0), third=0))
    count(second := Own(hvd.broadcast_object, hvd.rank))
    print("has", first.counter.count, first.own, first.third, second.count)
    try:
        count(type("Opaque", (hvd.elastic.TorchState,), {"save": lambda self: None})())
    except ValueError as error:
        print(error)
    """
    lines = "\n".join(line[4:] for line in body.splitlines())
    for _ in range(2):
        code, output = run_script(tmp_path, lines, 2, ["--checkpoint-dir", str(tmp_path / "saved")])
        assert code == 0, output
    assert "has 2 0 2/3 2" in output and "has 4 20 2/3 2" in output and "Opaque has a save() of its own" in output


def test_the_whole_job_is_killed_at_random_moments(tmp_path):
    chance, kills = random.Random(int(os.environ.get("SOAK_SEED", 0))), int(os.environ.get("SOAK_KILLS", 5))
    options, flags, steps, torn = {"epochs": 10**6, "ballast": 2**20}, ["--checkpoint-every", "0"], [], 0
    for _ in range(kills):
        with started(tmp_path, chance.randint(1, 4), flags, sharded=chance.random() < 0.5, **options) as job:
            wait_until(lambda: "starts at" in (tmp_path / "output").read_text() or job.poll() is not None, 120)
            time.sleep(chance.uniform(0, 0.6))
            assert job.poll() is None, (tmp_path / "output").read_text()
        output = (tmp_path / "output").read_text()
        assert "damaged" not in output
        steps.append(first_step(output))
        torn += any((tmp_path / "saved").glob("*.partial"))
    (tmp_path / "finish").touch()
    run(tmp_path, 2, flags, **options)
    audit_samples(tmp_path)
    assert steps == sorted(steps) and steps[-1] > 0
    print(f"{kills} kills, {torn} during a write, {result_of(tmp_path)['step']} steps")
