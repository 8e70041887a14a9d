"""The sampler never communicates, so one process can hold every rank's."""

import collections
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from horovod.common.exceptions import ArgumentError
from horovod.torch.elastic import ElasticSampler
from horovod.torch.elastic import sampler as module


def seated(rank, size):
    return mock.patch.multiple(module, rank=lambda: rank, size=lambda: size)


RECORDERS = {
    "full size": lambda sampler, number, size, rows: sampler.record_batch(number, size),
    "true size": lambda sampler, number, size, rows: sampler.record_batch(number, len(rows)),
    "offset": lambda sampler, number, size, rows: sampler.record_batch(number + 7, size),
    "indices": lambda sampler, number, size, rows: sampler.record_indices(torch.tensor(rows)),
    "looked up": lambda sampler, number, size, rows: sampler.record_indices(sampler.get_indices(number, size)),
}
EPOCHS = 3


def train_rank(sampler, batch_size, record, sets_epoch_first):
    """Yield the epoch and the rows of each step, at the moment of its commit."""
    for epoch in range(sampler.epoch, EPOCHS):
        if sets_epoch_first:
            sampler.set_epoch(epoch)
        expected = len(sampler)
        for number, rows in enumerate(torch.utils.data.BatchSampler(sampler, batch_size, drop_last=False)):
            record(sampler, number, batch_size, rows)
            expected -= len(rows)
            yield epoch, rows
        assert expected == 0
        if not sets_epoch_first:
            sampler.set_epoch(epoch + 1)


@given(
    length=st.integers(0, 60),
    shuffle=st.booleans(),
    recorder=st.sampled_from(sorted(RECORDERS)),
    sets_epoch_first=st.booleans(),
    generations=st.lists(st.tuples(st.integers(1, 7), st.integers(1, 5), st.integers(0, 6)), max_size=12),
)
def test_each_sample_is_trained_once_an_epoch(length, shuffle, recorder, sets_epoch_first, generations):
    saved, trained, last_size = {"epoch": 0, "processed_num": 0}, collections.defaultdict(list), {}
    for size, batch_size, steps in [*generations, (3, 2, 1000)]:
        commits = []
        for rank in range(size):
            with seated(rank, size):
                sampler = ElasticSampler(range(length), shuffle, seed=5)
                sampler.load_state_dict(saved)
                loop, own = train_rank(sampler, batch_size, RECORDERS[recorder], sets_epoch_first), [saved]
                for _, (epoch, rows) in zip(range(steps), loop, strict=False):
                    trained[epoch] += rows
                    last_size[epoch] = size
                    own.append(sampler.state_dict())
                commits.append(own)
        assert all(own == commits[0] for own in commits), "any rank's commit must do"
        saved = commits[0][-1]
    for epoch in range(EPOCHS):
        assert set(trained[epoch]) == set(range(length))
        assert len(trained[epoch]) - length < last_size.get(epoch, 1)


def test_the_order_follows_the_seed_and_the_epoch():
    def order(seed, epoch, shuffle=True):
        sampler = ElasticSampler(range(50), shuffle, seed)
        sampler.set_epoch(epoch)
        assert sampler.remaining_indices == list(sampler)
        return list(sampler)

    with seated(0, 1):
        assert order(1, 1) == order(1, 1) != order(1, 2) != order(7, 2)
        assert order(1, 1, shuffle=False) == list(range(50))


def test_the_same_epoch_begins_again_once_it_has_run():
    with seated(1, 2):
        sampler = ElasticSampler(range(8), shuffle=False)
        sampler.load_state_dict({"epoch": 0, "processed_num": 4})
        sampler.set_epoch(0)
        assert list(sampler) == [5, 7]
        sampler.set_epoch(0)
        assert list(sampler) == [1, 3, 5, 7]


@pytest.mark.parametrize("is_persistent", [False, True])
def test_prefetched_batches_do_not_count(is_persistent):
    with seated(0, 1):
        sampler = ElasticSampler(range(20))
        loader = DataLoader(range(20), 3, sampler=sampler, num_workers=1, persistent_workers=is_persistent)
        seen = []
        for steps in (2, 1, 10):
            for number, rows in zip(range(steps), loader, strict=False):
                seen += rows.tolist()
                sampler.record_batch(number, 3)
            sampler.load_state_dict(sampler.state_dict())
        assert sorted(seen) == list(range(20))


def test_bad_calls_change_nothing():
    with seated(0, 2):
        with pytest.raises(ArgumentError, match="dataset with a length"):
            ElasticSampler(iter([]))
        sampler = ElasticSampler(range(8), shuffle=False)
        with pytest.raises(ArgumentError, match="batch_size"):
            sampler.record_batch(0, 0)
        with pytest.raises(ArgumentError, match="not this rank's next"):
            sampler.record_indices([4, 6])
        for state in ({"epoch": 3, "processed_indices": {1}}, {"epoch": 3, "processed_num": -1}, None):
            with pytest.raises(ArgumentError, match="processed_num"):
                sampler.load_state_dict(state)
        assert sampler.state_dict() == {"epoch": 0, "processed_num": 0}
