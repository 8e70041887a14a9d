"""A sync never replaces what a process set trains with rank 0's values."""

import contextlib

import pytest
import torch
from torch import nn

import horovod.torch as hvd
from horovod.torch.elastic import PerRank, TorchState
from ranks import SHM2, on_ranks


@contextlib.contextmanager
def own_process_set():
    sets = [hvd.add_process_set([rank]) for rank in range(hvd.size())]
    yield sets[hvd.rank()]
    for each in sets:
        hvd.remove_process_set(each)


def model_of_this_rank():
    return nn.ParameterList([torch.tensor(float(hvd.rank()))])


def wrapped(model, process_set):
    return hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), process_set=process_set)


@on_ranks(SHM2)
def test_every_rank_refuses_before_anything_is_replaced():
    with own_process_set() as own:
        model = model_of_this_rank()
        optimizer = wrapped(model, own) if hvd.rank() else torch.optim.SGD(model.parameters(), 0.1)
        for names, values in (
            ("state.model and state.optimizer", {"model": model, "optimizer": optimizer}),
            ("state.model", {"model": model}),
            ("state.optimizer", {"model": PerRank(model), "optimizer": optimizer}),
            ("state.parts", {"parts": [nn.Linear(1, 1), model]}),
            ("state.weight", {"weight": model[0]}),
        ):
            with pytest.raises(ValueError, match=rf"ranks \[1\] trains {names}, .*PerRank"):
                hvd.elastic.run(lambda state: None)(TorchState(**values))
            assert model[0].item() == hvd.rank()


@on_ranks(SHM2)
def test_values_kept_by_rank_stay_apart_beside_a_shared_model():
    with own_process_set() as own:
        model, shared = model_of_this_rank(), model_of_this_rank()
        hvd.elastic.run(lambda state: state.commit())(
            TorchState(PerRank(model), PerRank(wrapped(model, own)), shared=shared)
        )
        assert (model[0].item(), shared[0].item()) == (hvd.rank(), 0)


@on_ranks(SHM2)
def test_an_optimizer_that_is_wrapped_after_the_sync_is_refused():
    with own_process_set() as own, pytest.raises(ValueError, match=r"trains state\.model"):
        hvd.elastic.run(lambda state: wrapped(state.model, own))(TorchState(model_of_this_rank()))
