"""Replicas that differ end the job, rounding is repaired, and join() leaves every rank with the final model."""

import pytest
import torch
from reference import assert_replicas_identical, batches, fit, mlp, one_weight
from torch import optim

import horovod.torch as hvd
from horovod.common.exceptions import MismatchError
from ranks import GLOO2, SHM2, SHM3, on_ranks

KINDS = {
    "plain": {},
    "sharded": {"shard_state": True},
    "local SGD": {"average_weights_every": 2},
    "Adasum": {"op": hvd.Adasum},
}


def build(seed=0, **options):
    torch.manual_seed(seed)
    model = mlp(4, 8, 1)
    return model, hvd.DistributedOptimizer(optim.Adam(model.parameters(), 0.01), model.named_parameters(), **options)


def train(model, optimizer, steps):
    fit(model, optimizer, batches([hvd.rank()]), range(steps))


@on_ranks(SHM2)
@pytest.mark.parametrize("kind", KINDS)
def test_a_missing_broadcast_raises_in_the_first_step(kind):
    with pytest.raises(MismatchError, match=r"In step 1, the replicas differ.*broadcast_parameters"):
        train(*build(hvd.rank(), **KINDS[kind]), 1)


@on_ranks(SHM3, GLOO2)
def test_a_flipped_bit_raises():
    model, optimizer = build()
    train(model, optimizer, 40)
    if hvd.rank() == 1:
        model[0].weight.data.view(torch.int32)[3, 3] ^= 1 << 22
    with pytest.raises(MismatchError, match=r"In step 47, the replicas differ: '0\.weight'"):
        train(model, optimizer, 10)


@on_ranks(SHM3, GLOO2)
def test_a_difference_in_the_last_bits_is_repaired():
    model, optimizer = build()
    train(model, optimizer, 7)
    if hvd.rank() == 1:
        model[0].weight.data.view(torch.int32).add_(2)
    train(model, optimizer, 1)
    assert_replicas_identical(model.state_dict())


@on_ranks(SHM3)
def test_learning_rates_are_compared_before_every_step():
    model, optimizer = build()
    train(model, optimizer, 10)
    optimizer.param_groups[0]["lr"] = 0.5 if hvd.rank() == 1 else 0.01
    with pytest.raises(MismatchError, match=r"lr in param_groups\[0\] is 0.01 on ranks 0, 2 and 0.5 on rank 1"):
        train(model, optimizer, 1)
    assert_replicas_identical(model.state_dict())


@on_ranks(SHM3, GLOO2)
@pytest.mark.parametrize("kind", KINDS)
def test_join_gives_every_rank_the_last_ranks_model(kind):
    model, optimizer = build(**KINDS[kind])
    for _ in range(2):
        train(model, optimizer, 2 + 4 * hvd.rank())
        before = hvd.join() == hvd.rank() and {name: each.clone() for name, each in model.state_dict().items()}
        assert_replicas_identical(model.state_dict())
        if before:
            torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        if kind != "sharded":
            assert_replicas_identical(optimizer.state_dict())


@on_ranks(SHM2)
@pytest.mark.parametrize("steps_of_rank_0", [0, 1])
def test_join_copies_the_weights_after_the_script_has_dropped_its_optimizer(steps_of_rank_0):
    weight, optimizer = one_weight()
    for _ in range(5 if hvd.rank() else steps_of_rank_0):
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()
    del optimizer
    hvd.join()
    assert weight.item() == -(5 + steps_of_rank_0) / 2


@on_ranks(SHM2)
def test_join_leaves_a_model_that_no_rank_has_trained_meanwhile():
    model, optimizer = build()
    train(model, optimizer, 2)
    model[0].bias.data.fill_(hvd.rank())
    hvd.join()
    assert model[0].bias[0] == hvd.rank()


@on_ranks(SHM2)
def test_join_copies_amps_master_weights():
    model, optimizer = hvd.amp.initialize(*build(), opt_level="O2", loss_scale=8.0, verbosity=0)
    for _ in range(2):
        for step in range(1 + 3 * hvd.rank()):
            optimizer.zero_grad()
            with hvd.amp.scale_loss(model(batches([hvd.rank()])(step)).square().mean(), optimizer) as loss:
                loss.backward()
            optimizer.step()
        hvd.join()
        assert_replicas_identical([each.detach() for each in hvd.amp.master_params(optimizer)])


@on_ranks(SHM2)
def test_broadcasting_an_optimizers_state_brings_the_weights_that_it_belongs_to():
    model, optimizer = build(seed=hvd.rank())
    hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    torch.testing.assert_close(model.state_dict(), build(seed=1)[0].state_dict(), rtol=0, atol=0)
