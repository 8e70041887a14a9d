"""Clipping sees the whole gradient, or step() raises on every rank."""

import contextlib
import math

import pytest
import torch
from reference import assert_matches_one_process, mlp, one_weight
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import horovod.torch as hvd
from horovod.common.exceptions import MismatchError
from ranks import GLOO2, SHM2, SHM3, on_ranks

EDITS = {
    "norm": lambda weight: clip_grad_norm_([weight], 0.5),
    "value": lambda weight: clip_grad_value_([weight], 0.5),
    "data": lambda weight: weight.grad.data.clamp_(max=0.5),
    "replace": lambda weight: setattr(weight, "grad", weight.grad.clamp(max=0.5)),
}


@contextlib.contextmanager
def refused(weight, match="optimizer.synchronize"):
    before = weight.item()
    with pytest.raises(MismatchError, match=match):
        yield
    assert weight.item() == before


def assert_trains_on(weight, optimizer):
    before = weight.item()
    optimizer.zero_grad()
    weight.sum().backward()
    optimizer.step()
    assert weight.item() == before - 1


@on_ranks(SHM2, SHM3)
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("later_passes", [0, 1, 2])
def test_an_edit_before_the_last_pass_is_refused_though_one_rank_made_it(edit, later_passes):
    weight, optimizer = one_weight(backward_passes_per_step=3)
    weight.sum().backward()
    if hvd.rank() == 1:
        EDITS[edit](weight)
    for _ in range(later_passes):
        weight.sum().backward()
    with refused(weight, "rank 1 edited the gradient of 'weight'.*optimizer.synchronize"):
        optimizer.step()
    assert_trains_on(weight, optimizer)


@on_ranks(SHM2)
@pytest.mark.parametrize("wait_in_backward", [False, True])
def test_an_edit_after_a_pass_that_did_not_wait_is_refused(wait_in_backward):
    weight, optimizer = one_weight(wait_in_backward=wait_in_backward)
    with optimizer.no_sync() if wait_in_backward else contextlib.nullcontext():
        weight.sum().backward()
    EDITS["norm"](weight)
    with refused(weight):
        optimizer.step()


@on_ranks(SHM2, GLOO2)
@pytest.mark.parametrize("is_synchronized", [False, True])
def test_clipping_after_fewer_passes_than_another_rank(is_synchronized):
    weight, optimizer = one_weight()
    for _ in range(2 - hvd.rank()):
        (2 * weight.sum()).backward()
    if is_synchronized:
        optimizer.synchronize()
    clip_grad_value_([weight], 2.5)
    with contextlib.nullcontext() if is_synchronized else refused(weight), optimizer.skip_synchronize():
        optimizer.step()
    assert weight.item() == (-2.5 if is_synchronized else 0)


@on_ranks(SHM2)
@pytest.mark.parametrize("edit", ["norm", "value"])
def test_clipping_an_assigned_gradient_needs_synchronize(edit):
    weight, optimizer = one_weight()
    weight.grad = torch.tensor([4.0 * hvd.rank()])
    EDITS[edit](weight)
    with refused(weight):
        optimizer.step()
    optimizer.zero_grad()
    weight.grad = torch.zeros(1)
    for _ in range(3):  # The same tensor is used again, so an earlier step's clipping must not count.
        weight.grad.fill_(4.0 * hvd.rank())
        optimizer.synchronize()
        EDITS[edit](weight)
        with optimizer.skip_synchronize():
            optimizer.step()
    assert weight.item() == pytest.approx(-1.5)


@on_ranks(SHM2)
def test_clipping_a_parameter_that_was_put_straight_into_a_group_is_refused():
    weight, optimizer = one_weight()
    optimizer.param_groups[0]["params"].append(late := nn.Parameter(torch.zeros(1)))
    (weight + late).sum().backward()
    clip_grad_norm_([weight, late], 0.5)
    with refused(weight):
        optimizer.step()


@on_ranks(SHM2)
def test_clipping_after_edits_that_differ_is_refused():
    weight, optimizer = one_weight()
    weight.sum().backward()
    weight.grad -= 2 * hvd.rank()
    EDITS["value"](weight)
    with refused(weight):
        optimizer.step()
    assert_trains_on(weight, optimizer)


@on_ranks(SHM2)
@pytest.mark.parametrize("later_passes", [0, 1, 2])
def test_unequal_edits_of_a_sum_are_refused(later_passes):
    weight, optimizer = one_weight(op=hvd.Sum)

    def train(term):
        optimizer.zero_grad()
        weight.sum().backward()
        weight.grad += term
        for _ in range(later_passes):
            weight.sum().backward()
        optimizer.step()

    train(1)
    train(1)
    assert weight.item() == -2 * (3 + 2 * later_passes)
    with refused(weight, "op=hvd.Average"):
        train(hvd.rank())


@on_ranks(SHM2)
@pytest.mark.parametrize("cause", ["fewer passes", "assigned", "no wait"])
def test_unscaling_a_local_gradient_of_any_size_needs_synchronize(cause):
    weight, scaler = nn.Parameter(torch.zeros(2**17)), torch.amp.GradScaler("cpu", init_scale=4)
    options = {"backward_passes_per_step": 1 + (cause == "fewer passes"), "wait_in_backward": cause != "no wait"}
    optimizer = hvd.DistributedOptimizer(optim.SGD([weight], 1), **options)

    def train(is_synchronized):
        optimizer.zero_grad()
        loss = scaler.scale(weight.sum())
        if cause == "assigned":
            (weight.grad,) = [gradient.clone() for gradient in torch.autograd.grad(loss, weight)]
        else:
            loss.backward()
        if is_synchronized:
            optimizer.synchronize()
        scaler.unscale_(optimizer)
        with optimizer.skip_synchronize():
            scaler.step(optimizer)
        scaler.update()

    for _ in range(3):
        train(True)
    with pytest.raises(MismatchError, match="before all of it was reduced"):
        train(False)
    assert weight.unique().tolist() == [-3]


@on_ranks(SHM2)
@pytest.mark.parametrize("set_to_none", [False, True])
def test_unscaling_and_clipping_beside_a_parameter_that_some_steps_do_not_use(set_to_none):
    def loop(wrap, batch):
        model, scaler = nn.ModuleList([mlp(4, 8, 1), mlp(4, 8, 1)]), torch.amp.GradScaler("cpu")
        optimizer = wrap(optim.SGD(model.parameters(), 0.1), model)
        for step in range(6):
            (model if step % 3 else optimizer).zero_grad(set_to_none)
            scaler.scale(model[step % 2](batch(step)).square().mean() * (math.nan if step == 5 else 1)).backward()
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        return model

    assert_matches_one_process(loop)


@on_ranks(SHM2)
@pytest.mark.parametrize("is_assigned", [False, True])
def test_each_rank_may_clip_its_own_part_inside_no_sync(is_assigned):
    weight, optimizer = one_weight()
    with optimizer.no_sync():
        if is_assigned:
            weight.grad = torch.tensor([4.0 * hvd.rank()])
        else:
            (4.0 * hvd.rank() * weight).sum().backward()
        EDITS["value"](weight)
    optimizer.step()
    assert weight.item() == -0.25


@on_ranks(SHM2, SHM3)
@pytest.mark.parametrize("set_to_none", [False, True])
def test_clearing_or_reading_a_local_gradient_is_no_edit(set_to_none):
    def loop(wrap, batch):
        model = mlp(4, 8, 1)
        optimizer = wrap(optim.SGD(model.parameters(), 0.1), model, backward_passes_per_step=4)
        for step in range(3):
            model(batch(9)).sum().backward()
            clip_grad_norm_(model.parameters(), 0.01)  # These two passes are thrown away.
            model(batch(8)).sum().backward()
            model.zero_grad(set_to_none)
            model(batch(step)).square().mean().backward()
            nn.utils.get_total_norm([each.grad for each in model.parameters()])
            optimizer.step()
            optimizer.zero_grad(set_to_none)
        return model

    assert_matches_one_process(loop)


@on_ranks(SHM2)
@pytest.mark.parametrize(
    "kind", ["clamp", "norm", "power", "comparison", "items", "utils norm", "utils value", "accumulated"]
)
def test_a_hook_that_clips_is_refused(kind):
    weight, optimizer = one_weight()
    if kind == "clamp":
        weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    elif kind == "norm":
        weight.register_hook(lambda gradient: gradient / (gradient.norm() + 1))
    elif kind == "power":
        weight.register_hook(lambda gradient: gradient / (gradient * gradient).sum() ** 0.5)
    elif kind == "comparison":
        weight.register_hook(lambda gradient: torch.where(gradient > 0.1, 0.1, gradient))
    elif kind == "items":
        weight.register_post_accumulate_grad_hook(lambda own: own.grad.__setitem__(own.grad > 0.1, 0.1))
    elif kind.startswith("utils"):
        weight.register_post_accumulate_grad_hook(lambda own: (EDITS[kind.split()[1]](own), None)[1])
    else:
        weight.register_post_accumulate_grad_hook(lambda own: (own.grad.data.clamp_(-1, 1), None)[1])
    optimizer.zero_grad()
    weight.sum().backward()
    with refused(weight, "a hook on 'weight'.*after backward"):
        optimizer.step()


@on_ranks(SHM2)
def test_a_hook_may_take_the_gradients_shape_and_dtype():
    weight, optimizer = one_weight()
    weight.register_hook(lambda gradient: gradient * (torch.ones(1).to(gradient) > 0) * torch.ones_like(gradient).abs())
    weight.register_hook(lambda gradient: gradient + 0 * weight.detach().type_as(gradient).sign())
    weight.register_hook(lambda gradient: gradient * gradient.new_ones(1).sqrt())
    for _ in range(3):
        assert_trains_on(weight, optimizer)


@on_ranks(SHM2)
def test_a_hook_that_masks_and_logs_is_called_once_a_pass():
    weight, optimizer = one_weight()
    norms = []
    handle = weight.register_hook(lambda gradient: (norms.append(gradient.norm()), gradient * 0.5)[1])
    for step in range(4):
        optimizer.zero_grad()
        if step == 2:
            handle.remove()
        weight.sum().backward()
        optimizer.step()
    assert (weight.item(), len(norms)) == (-3, 2)


@on_ranks(SHM2)
@pytest.mark.parametrize("clips", [False, True])
def test_a_clip_is_noticed_when_the_next_pass_takes_another_head(clips):
    layers = nn.ModuleList(nn.Linear(1, 1) for _ in range(3))
    hvd.broadcast_parameters(layers.state_dict(), 0)
    trunk, *heads = layers
    optimizer = hvd.DistributedOptimizer(optim.SGD(layers.parameters(), 0.1), backward_passes_per_step=2)
    heads[0](trunk(torch.ones(1))).backward()
    if clips:
        clip_grad_norm_(trunk.parameters(), 1e-6)
    heads[1](trunk(torch.ones(1))).backward()
    with refused(trunk.weight) if clips else contextlib.nullcontext():
        optimizer.step()
    assert hvd.allgather(trunk.weight.detach()).unique().numel() == 1


@on_ranks(SHM2)
def test_a_summed_gradient_that_was_clipped_alone_is_not_summed_again():
    first, second = (nn.Parameter(torch.zeros(1)) for _ in range(2))
    optimizer = hvd.DistributedOptimizer(optim.SGD([first, second], 1.0), [("a", first), ("b", second)], op=hvd.Sum)
    (first + second).backward()
    clip_grad_value_([second], 0.5)
    optimizer.step()
    optimizer.step()
    assert (first.item(), second.item()) == (-4, -1)
