"""State that differs by rank, streams, and a state's own state_dict()."""

import copy
import logging
import random
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import horovod.torch as hvd
from ranks import SHM2, SHM3, on_ranks, run_script


class Reader:
    def __init__(self, position):
        self.position = position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def warnings_of_a_sync(state):
    with mock.patch.object(logging.getLogger("horovod._elastic.committer"), "warning") as warn:
        hvd.elastic.run(lambda _: None)(state)
    return [call.args[0] % call.args[1:] for call in warn.call_args_list]


@on_ranks(SHM2)
def test_per_rank_values_are_restored_and_never_synced():
    seed = hvd.rank()
    reader, rows = Reader(seed), [seed]
    generators = torch.Generator().manual_seed(seed), random.Random(seed), np.random.default_rng(seed)
    values = dict(zip("abcde", (reader, rows, *generators), strict=True))
    state = hvd.elastic.TorchState(**{name: hvd.elastic.PerRank(each) for name, each in values.items()})
    assert warnings_of_a_sync(state) == [] and state.a is reader and state.b is rows

    def draws():
        return torch.rand((), generator=generators[0]).item(), generators[1].random(), generators[2].random()

    first, reader.position, rows[0] = draws(), 9, 9
    state.restore()
    assert (reader.position, rows, draws()) == (seed, [seed], first)
    assert all(ours != theirs for ours, theirs in zip(*hvd.allgather_object(first), strict=True))


@pytest.mark.parametrize("behind", [0, 1])
def test_per_rank_values_go_back_to_the_commit_that_rank_0_has(tmp_path, behind):
    script = f"""
        import random
        hvd.init()
        faults = [hvd.HorovodInternalError("a loss")] * (hvd.rank() == {behind})

        class Interrupted(hvd.elastic.TorchState):
            def save(self):
                if self.step == 3 and faults:
                    raise faults.pop()
                super().save()

        @hvd.elastic.run
        def train(state):
            print("starts at", state.step)
            while state.step < 5:
                state.step += 1
                state.drawn.append(state.noise.random())
                state.commit()

        state = Interrupted(step=0, drawn=hvd.elastic.PerRank([]), noise=hvd.elastic.PerRank(random.Random(hvd.rank())))
        train(state)
        noise = random.Random(hvd.rank())
        assert state.drawn == [noise.random() for _ in range(5)], state.drawn
    """
    code, output = run_script(tmp_path, script, flags=["--min-np", "2", "-H", "localhost:2"])
    assert code == 0 and output.count(f"starts at {2 + behind}") == 2, output


@on_ranks(SHM2)
def test_state_that_differs_at_the_first_sync_earns_one_warning():
    torch.manual_seed(hvd.rank())
    alike = {"loss": float("nan"), "tensor": torch.tensor([torch.nan]), "array": np.ones(2), "thing": object()}
    alike["uncomparable"] = torch.ones(2, device="meta")
    state = hvd.elastic.TorchState(nn.Linear(2, 2), reader=Reader(hvd.rank()), seen=[hvd.rank()], **alike)
    found = warnings_of_a_sync(state)
    assert len(found) == hvd.rank()
    assert all("its own state.seen and state.reader, and" in each and "PerRank" in each for each in found)
    state.seen = [hvd.rank()]
    assert warnings_of_a_sync(state) == []


@on_ranks(SHM2, SHM3)
def test_a_stream_gives_each_row_once_from_any_position():
    for length, start in ((0, 0), (1, 0), (25, 0), (25, 7)):
        stream = hvd.elastic.ElasticStream(lambda position, length=length: range(position, length), batch_size=2)
        stream.load_state_dict({"version": 1, "position": start})
        batches = hvd.allgather_object(list(stream))
        assert len(set(map(len, batches))) == 1 and stream.position == length
        assert sorted(row for each in batches for batch in each for row in batch) == list(range(start, length))


@on_ranks(SHM2)
def test_state_dict_and_load_state_dict():
    def build():
        model = nn.Linear(2, 2)
        optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()))
        return hvd.elastic.TorchState(model, optimizer, readers=[Reader(0), Reader(0)], epoch=0)

    state = build()
    state.sync()
    state.model(torch.ones(2)).sum().backward()
    state.optimizer.step()
    state.epoch = state.readers[1].position = 3
    saved, other = copy.deepcopy(state.state_dict()), build()
    other.load_state_dict(saved)
    assert (other.epoch, other.readers[1].position) == (3, 3)
    torch.testing.assert_close(other.model.state_dict(), state.model.state_dict())
    torch.testing.assert_close(other.optimizer.state_dict()["state"], state.optimizer.state_dict()["state"])
    with pytest.raises(ValueError, match="the saved one has"):
        hvd.elastic.TorchState(epoch=0).load_state_dict(saved)
    with pytest.raises(ValueError, match="'state_dict' is a method"):
        hvd.elastic.TorchState(state_dict={"a": 1})


@on_ranks(SHM2)
def test_a_dropped_state_is_freed_at_once_and_a_copy_is_its_own():
    state = hvd.elastic.TorchState(nn.Linear(2, 2), epoch=1)
    copied, reference = copy.deepcopy(state), weakref.ref(state)
    del state
    assert reference() is None
    copied.epoch = 2
    copied.restore()
    assert copied.epoch == 1


@on_ranks(SHM2)
def test_a_ranks_own_parameters_and_modules_are_restored_in_place():
    weight, nets = nn.Parameter(torch.tensor(1.0 + hvd.rank())), {"inner": [nn.Linear(1, 1)]}
    net = nets["inner"][0]
    net.register_buffer("cache", torch.zeros(1), persistent=False)
    state = hvd.elastic.TorchState(weight=hvd.elastic.PerRank(weight), nets=hvd.elastic.PerRank(nets))
    state.sync()
    bias, saved = net.bias.item(), copy.deepcopy(state.state_dict())
    # Format 1 held copies of the objects themselves.
    earlier = saved | {"values": saved["values"] | copy.deepcopy({"weight": weight, "nets": nets})}
    for undo in state.restore, lambda: state.load_state_dict(saved), lambda: state.load_state_dict(earlier):
        for tensor in weight.data, net.bias.data, net.cache:
            tensor += 5
        undo()
        assert state.weight is weight and state.nets["inner"][0] is net
        assert (weight.item(), net.bias.item(), net.cache.item()) == (1 + hvd.rank(), bias, 0)


@on_ranks(SHM2)
def test_a_ranks_own_list_of_modules_may_change_its_length():
    first, second = nn.Linear(1, 1), nn.Linear(2, 1)
    state = hvd.elastic.TorchState(pool=hvd.elastic.PerRank([first]))
    state.pool.append(second)
    state.commit()
    for change in lambda: state.pool.append(nn.Linear(3, 1)), state.pool.pop:
        change()
        state.restore()
        assert len(state.pool) == 2 and state.pool[0] is first and torch.equal(state.pool[1].weight, second.weight)
