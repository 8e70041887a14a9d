"""A backward pass that only some ranks throw away is kept out of training, or refused on every rank."""

import contextlib
import re

import pytest
import torch
from reference import assert_matches_one_process, fit, mlp, one_weight
from torch import nn, optim

import horovod.torch as hvd
from horovod.common.exceptions import MismatchError
from ranks import GLOO2, SHM2, SHM3, on_ranks

WAYS_TO_CLEAR = pytest.mark.parametrize("way", ["optimizer", "optimizer in place", "model", "model in place"])


def clear(way, model, optimizer):
    (optimizer if way.startswith("optimizer") else model).zero_grad(set_to_none=not way.endswith("in place"))


def loss_of(model, rows):
    return model(rows).square().mean()


def is_distributed(optimizer):
    return hasattr(optimizer, "no_sync")


@contextlib.contextmanager
def refused(rank):
    with pytest.raises(MismatchError) as raised:
        yield
    line = r"\S*test_discarded_passes.py:\d+"
    assert re.match(rf"rank {rank} cleared .*zero_grad.* at {line}, .* by {line}\. .*no_sync", str(raised.value))
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == hvd.size()


@on_ranks(SHM2, SHM3, GLOO2)
@WAYS_TO_CLEAR
def test_class_maps_on_one_rank_between_steps_stay_local(way):
    def loop(wrap, batch):
        model = mlp(4, 8, 8, 1)
        optimizer = wrap(optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True, foreach=True), model)
        for step in range(4):
            clear(way, model, optimizer)
            loss_of(model, batch(step)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            for _ in range(2 * (is_distributed(optimizer) and hvd.rank() == step % 2 and step < 3)):
                model(1000 * batch(9)).sum().backward()
        return model

    assert_matches_one_process(loop)


@on_ranks(SHM2, SHM3)
def test_a_rank_that_keeps_its_old_gradient_on_purpose_still_counts():
    weight, optimizer = one_weight()
    for step in range(2):
        if hvd.rank() or not step:
            optimizer.zero_grad()
        (6 * weight).sum().backward()
        optimizer.step()
    assert weight.item() == -12 - 6 / hvd.size()


@on_ranks(SHM2, SHM3, GLOO2)
@WAYS_TO_CLEAR
def test_a_batch_that_one_rank_drops_after_backward_is_refused(way):
    torch.manual_seed(0)
    model = mlp(4, 8, 8, 1)
    optimizer = hvd.DistributedOptimizer(optim.SGD(model.parameters(), 0.1), model.named_parameters())
    fit(model, optimizer, lambda _: torch.ones(2, 4), range(2))
    before = model[0].weight.clone()
    optimizer.zero_grad()
    loss_of(model, torch.full((2, 4), torch.nan if hvd.rank() == 1 else 1.0)).backward()
    if hvd.rank() == 1:
        clear(way, model, optimizer)
    with refused(rank=1):
        optimizer.step()
    fit(model, optimizer, lambda _: torch.zeros(2, 4), [0])
    assert torch.equal(model[0].weight, before)  # whose gradient is zero for these rows


@on_ranks(SHM2, SHM3, GLOO2)
@WAYS_TO_CLEAR
def test_an_adversarial_search_that_is_longer_on_one_rank_is_refused(way):
    model = mlp(4, 8, 8, 1)
    optimizer = hvd.DistributedOptimizer(optim.SGD(model.parameters(), 0.1), model.named_parameters())
    with refused(rank=0):
        for _ in range(3 if hvd.rank() == 0 else 2):
            loss_of(model, torch.randn(2, 4)).backward()
            clear(way, model, optimizer)
        loss_of(model, torch.randn(2, 4)).backward()
        optimizer.step()


@on_ranks(SHM2, SHM3, GLOO2)
@WAYS_TO_CLEAR
@pytest.mark.parametrize("is_even", [True, False], ids=["alike on all ranks", "uneven inside no_sync"])
def test_an_adversarial_search_is_not_trained_on(way, is_even):
    def loop(wrap, batch):
        model = mlp(4, 8, 8, 1)
        optimizer = wrap(optim.SGD(model.parameters(), 0.1), model)
        for step in range(3):
            with contextlib.nullcontext() if is_even or not is_distributed(optimizer) else optimizer.no_sync():
                for _ in range(2 if is_even else hvd.rank()):
                    model(batch(step + 50)).sum().backward()
                    clear(way, model, optimizer)
            loss_of(model, batch(step)).backward()
            optimizer.step()
            clear(way, model, optimizer)
        return model

    assert_matches_one_process(loop)


@on_ranks(SHM2, SHM3)
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=["Average", "Sum"])
def test_no_sync_accumulates_locally_until_the_next_pass(op):
    weight, optimizer = one_weight(op=op)
    with optimizer.no_sync():
        (hvd.rank() * weight).sum().backward()
    assert weight.grad.item() == hvd.rank()
    weight.sum().backward()
    assert weight.grad.item() == sum(range(1, hvd.size() + 1)) / (hvd.size() if op == hvd.Average else 1)
    optimizer.step()


@on_ranks(SHM2)
def test_a_late_discard_beside_a_rank_that_made_a_pass_is_refused():
    """Rank 0 already waits in step(), and would otherwise take the empty gradient of rank 1 and lose its own."""
    weight, optimizer = one_weight()
    weight.sum().backward()
    if hvd.rank() == 1:
        (1000 * weight).sum().backward()
        optimizer.zero_grad()
    with refused(rank=1):
        optimizer.step()


@on_ranks(SHM2, SHM3)
def test_a_gan_beside_a_joined_rank_raises_no_false_alarm():
    maker, critic = mlp(4, 4), mlp(4, 1)
    makers, critics = (hvd.DistributedOptimizer(optim.SGD(each.parameters(), 0.1)) for each in (maker, critic))
    for _ in range(2):
        for _ in range(1 + hvd.rank()):
            critic.zero_grad()
            loss_of(critic, torch.randn(2, 4)).backward()
            critics.step()
            makers.zero_grad()
            loss_of(critic, maker(torch.randn(2, 4))).backward()
            makers.step()
        assert hvd.join() == hvd.size() - 1
