"""Everything comes back from a checkpoint as it was."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from checkpoint_jobs import (
    audit_samples,
    checkpoints,
    counting,
    first_step,
    result_of,
    run,
    run_resumable,
)

FORMAT_1 = Path(__file__).with_name("format_1")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    run_resumable(folder)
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
    run_resumable(tmp_path, how="SIGTERM", fails=True, **options)
    assert first_step(run_resumable(tmp_path, sharded=options.get("sharded", False))) == resumed_at
    torch.testing.assert_close(result_of(tmp_path)["model"], result_of(unbroken)["model"], rtol=0, atol=0)
    audit_samples(tmp_path)


def test_random_numbers_in_loader_processes_repeat_after_a_resume(tmp_path, tmp_path_factory):
    unbroken = tmp_path_factory.mktemp("loaders")
    run_resumable(unbroken, loaders=2)
    run_resumable(tmp_path, how="SIGTERM", stop_at=4, loaders=2, fails=True)
    assert first_step(run_resumable(tmp_path, loaders=2)) == 5
    torch.testing.assert_close(result_of(tmp_path)["model"], result_of(unbroken)["model"], rtol=0, atol=0)


@pytest.mark.parametrize(("before", "after"), [(True, False), (False, True)], ids=["sharded first", "sharded second"])
def test_another_number_of_ranks_and_another_sharding(tmp_path, before, after):
    run_resumable(tmp_path, 3, how="SIGTERM", stop_at=3, sharded=before, width=2**14, fails=True)
    output = run_resumable(tmp_path, 2, sharded=after, width=2**14)
    assert first_step(output) == 4 and "only the first 2 keep their own noise" in output
    audit_samples(tmp_path)


def test_plain_pytorch_opens_a_checkpoint(unbroken):
    saved = torch.load(checkpoints(unbroken)[-1] / "rank-0.pt", weights_only=True)
    assert saved["version"] == 2 and "roundel.pickled" not in repr(saved)
    torch.testing.assert_close(saved["values"]["model"], result_of(unbroken)["model"])


@pytest.mark.parametrize("kind", ["whole", "sharded"])
def test_a_folder_of_format_1_resumes_to_the_same_bits(tmp_path, kind):
    source, unbroken = (FORMAT_1 / "job.py").read_text(), tmp_path / "unbroken"
    unbroken.mkdir()
    run(unbroken, source, kind, 8, ranks=2)
    shutil.copytree(FORMAT_1 / kind, tmp_path / "saved")
    for path in (tmp_path / "saved").glob("*/rank-*"):
        path.chmod(0o644)  # Git leaves that to the umask, and a part holds a pickle.
    assert first_step(run(tmp_path, source, kind, 8, ranks=2)) == 4
    for name in "result-0", "result-1":
        assert (tmp_path / name).read_text() == (unbroken / name).read_text()


# The first job runs to its end, with its last commit at step 5. The second resumes there.
TWICE = """
def rows_at(step):
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(100 * step + hvd.rank())) + hvd.rank()

optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), **wrapping)

@hvd.elastic.run
def train(state):
    print("starts at step", state.step)
    while state.step < 10:
        optimizer.zero_grad()
        loss_of(rows_at(state.step)).backward()
        optimizer.step()
        state.step += 1
        if state.step <= 5:
            state.commit()

train(hvd.elastic.TorchState(model, optimizer, step=0))
everything = dict(model.named_parameters()), dict(model.named_buffers()), optimizer.state_dict()["state"]
torch.save(everything, f"{sys.argv[1]}-{hvd.rank()}.pt")
"""
MOMENTUM = """
model, wrapping = nn.Linear(4, 3), {}
optimizer = optim.SGD(model.parameters(), 0.02, momentum=0.9)
loss_of = lambda rows: (model(rows) - 1).square().mean()
"""
QUEUE = """
model.register_buffer("queue", torch.zeros(%d, 3), persistent=%s)
def loss_of(rows):
    model.queue = torch.cat([model(rows).detach(), model.queue[:23]])
    return (model(rows) @ model.queue.T).tanh().mean()
"""
OBSERVER = """
from torch.ao.quantization import default_per_channel_weight_fake_quant
model.rounding = default_per_channel_weight_fake_quant()
loss_of = lambda rows: (rows @ model.rounding(model.weight).T + model.bias).square().mean()
"""
NESTED = """
class Nested(optim.Optimizer):
    @torch.no_grad()
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            first = {"sum": torch.zeros_like(weight, dtype=torch.float64), "counts": [torch.zeros(1, dtype=torch.int8)]}
            inner = self.state[weight].setdefault("inner", first)
            inner["sum"] += weight.grad.double() / 3
            inner["counts"][0] += 1
            weight -= 0.01 * inner["sum"] / inner["counts"][0]
optimizer = Nested(model.parameters(), {})
"""
REPLICAS = {
    "each rank's buffer": QUEUE % (31, True),
    "a buffer outside state_dict()": QUEUE % (31, False),
    "one there that grows": QUEUE % (0, False),
    "buffers that loading resizes": OBSERVER,
    "local SGD in mid-period": "wrapping = {'average_weights_every': 3}",
    "Adasum": "wrapping = {'op': hvd.Adasum}",
    "nested state with its dtypes": NESTED,
}


@pytest.mark.parametrize("name", REPLICAS)
def test_each_rank_resumes_to_the_same_bits(tmp_path, name):
    for job, step in ("unbroken", 0), ("resumed", 5):
        assert first_step(run(tmp_path, MOMENTUM + REPLICAS[name] + TWICE, job, ranks=2)) == step
    for rank in range(2):
        resumed, unbroken = (torch.load(tmp_path / f"{job}-{rank}.pt") for job in ("resumed", "unbroken"))
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_enums_and_dataclasses_are_the_scripts_own_on_every_rank(tmp_path):
    source = """
    import dataclasses, enum

    class Phase(enum.Enum):
        WARM_UP, MAIN = 1, 2

    def main():
        @dataclasses.dataclass
        class Best:
            phase: Phase

        @hvd.elastic.run
        def train(state):
            print("is", state.phase is Phase.MAIN, state.best == [Best(Phase.MAIN)], state.own is Phase.MAIN)
            state.phase, state.best, state.own = Phase.MAIN, [Best(Phase.MAIN)], Phase.MAIN
            state.commit()

        train(hvd.elastic.TorchState(phase=Phase.WARM_UP, best=[], own=hvd.elastic.PerRank(None)))

    main()
    """
    assert run(tmp_path, source, ranks=2).count("is False False False") == 2
    assert run(tmp_path, source, ranks=2).count("is True True True") == 2


def test_an_added_value_keeps_its_initial_value_and_a_removed_one_is_refused(tmp_path):
    run(tmp_path, counting(), 2, ranks=2)
    added = """
    values = {"patience": 7, "head": nn.Linear(1, 1), "own": hvd.elastic.PerRank(hvd.rank())}
    def after_commit(state): print("has", state.patience, state.own)
    """
    output = run(tmp_path, counting(added), 3, ranks=2)
    assert first_step(output) == 2 and "has 7 0" in output and "has 7 1" in output
    assert output.count("has no state.patience or state.own or state.head") == 1
    assert "The checkpoint has head, own, patience, and" in run(tmp_path, counting(), 4, fails=True)


@pytest.mark.parametrize("danger", ["mode", "owner"])
def test_a_pickle_is_loaded_only_from_a_file_that_nobody_else_can_write(tmp_path, danger):
    if danger == "owner" and os.geteuid():
        pytest.skip("needs root, to give a file away")
    pickled = """
    os.umask(0)
    class Marker:
        def __deepcopy__(self, memo): return self
        def __reduce__(self): return os.makedirs, ("loaded", 0o700, True)
    values = {"marker": Marker()} if once("pickled") else {"marker": None}
    """
    run(tmp_path, counting(pickled), 1)
    shutil.rmtree(tmp_path / "loaded", ignore_errors=True)  # A sync may have made it.
    part = checkpoints(tmp_path)[-1] / "rank-0.pt"
    assert not part.stat().st_mode & 0o022

    def expose():
        part.chmod(0o664) if danger == "mode" else os.chown(part, 12345, -1)

    expose()
    assert "holds a pickle" in run(tmp_path, counting(pickled), 2, fails=True)
    assert not (tmp_path / "loaded").exists()
    part.chmod(0o644)
    os.chown(part, os.geteuid(), -1)
    run(tmp_path, counting(pickled), 2)
    assert (tmp_path / "loaded").exists()

    shutil.rmtree(tmp_path / "saved")
    run(tmp_path, counting(), 1)
    expose()
    assert first_step(run(tmp_path, counting(), 2)) == 1  # This one holds no pickle.


def test_a_users_own_objects_handlers_and_states(tmp_path):
    body = """
    import fractions
    from horovod.torch.elastic.state import StateHandler, get_handler_registry, set_handler_registry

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
    run(tmp_path, body, ranks=2)
    output = run(tmp_path, body, ranks=2)
    assert "has 4 20 2/3 2" in output and "has 2 0 2/3 2" in output and "Opaque has a save() of its own" in output
