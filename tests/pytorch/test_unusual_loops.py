"""Loops in which parameters, optimizers or graphs change. Each gives the weights of one process, or is refused."""

import collections
import contextlib
import copy
import gc
import sys
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from reference import assert_matches_one_process, assert_replicas_identical, batches, fit, mlp, one_weight
from torch import nn, optim

import horovod.torch as hvd
from horovod.common.exceptions import MismatchError
from horovod.torch._gradients.sync import GradientSync
from ranks import GLOO2, SHM2, SHM3, on_ranks

JOBS = (SHM2, SHM3, GLOO2)


def clipped_step(model, optimizer, rows):
    """It calls nothing of the optimizer's before it clips, so it is right only if the hooks are in place."""
    model.zero_grad()
    model(rows).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()


def gradient_after_one_pass(weight):
    weight.grad = None
    (weight * hvd.rank()).sum().backward()
    return weight.grad.item()


@on_ranks(*JOBS)
@pytest.mark.parametrize("kind", ["plain", "clipped", "summed"])
def test_the_usual_step_never_takes_the_general_path(kind):
    torch.manual_seed(0)
    model = mlp(4, 8, 8, 1)
    optimizer = hvd.DistributedOptimizer(
        optim.SGD(model.parameters(), 0.1), op=hvd.Sum if kind == "summed" else hvd.Average
    )
    rows = batches([hvd.rank()])
    fit(model, optimizer, rows, [0])
    with mock.patch.object(GradientSync, "reduce_in_general", side_effect=AssertionError):
        for step in range(3):
            clipped_step(model, optimizer, rows(step)) if kind == "clipped" else fit(model, optimizer, rows, [step])


@on_ranks(SHM2)
def test_hooks_go_with_their_optimizer_and_pass_to_an_older_one():
    weight, older = one_weight()
    newer = hvd.DistributedOptimizer(optim.SGD([weight], 1.0), op=hvd.Sum)
    assert gradient_after_one_pass(weight) == 1
    del newer
    assert gradient_after_one_pass(weight) == 0.5
    del older
    assert gradient_after_one_pass(weight) == hvd.rank()


@on_ranks(SHM3)
def test_a_parameter_moves_between_process_sets():
    pair = hvd.add_process_set([1, 2])
    weight, everyone = one_weight()
    some = hvd.DistributedOptimizer(optim.SGD([weight], 1.0), op=hvd.Sum, process_set=pair)
    assert gradient_after_one_pass(weight) == (3 if pair.included() else 0)
    everyone.zero_grad()
    assert gradient_after_one_pass(weight) == 1
    some.zero_grad()
    hvd.remove_process_set(pair)
    assert gradient_after_one_pass(weight) == hvd.rank()


@on_ranks(*JOBS)
def test_a_copy_is_hooked_at_once_and_one_on_a_single_rank_does_no_harm():
    def loop(wrap, batch):
        model = mlp(4, 8, 1)
        pair = model, wrap(optim.Adam(model.parameters(), 0.1), model)
        best = [copy.deepcopy(pair) for _ in range(hvd.rank())]
        for step in range(3):
            clipped_step(*(pair := copy.deepcopy(pair)), batch(step))
        del best
        return pair[0]

    assert_matches_one_process(loop)


@on_ranks(*JOBS)
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=["Average", "Sum"])
def test_replaced_parameters_are_trained_and_freed(op):
    def loop(wrap, batch):
        model, old = nn.ParameterList([torch.ones(2, 4), torch.ones(40)]), []
        optimizer = wrap(optim.SGD(model.parameters(), 0.001), model, op=op)
        for step in range(5):
            losses = (batch(step) @ model[0].T).square().sum(1) * model[1].mean()
            (losses.sum() if op == hvd.Sum else losses.mean()).backward()
            optimizer.step()
            old.append(weakref.ref(model[0]))
            model[0] = optimizer.param_groups[0]["params"][0] = nn.Parameter(
                torch.cat([model[0], model[0][:1]]).detach()
            )
            optimizer.zero_grad()
        del losses
        gc.collect()
        assert not any(each() is not None for each in old)
        return model

    assert_matches_one_process(loop)


@on_ranks(*JOBS)
@pytest.mark.parametrize("change", ["shrink", "grow", "cast", "swap", "swap with gradients"])
def test_parameters_that_change_in_place(change):
    def loop(wrap, batch):
        model = nn.Sequential(nn.Linear(4, 30), nn.Linear(30, 5, bias=False))
        optimizer, last = wrap(optim.SGD(model.parameters(), 0.1), model), model[1].weight
        for step in range(6):
            if step == 3 and change != "swap with gradients":
                model.zero_grad()
            if step == 3 and change.startswith("swap"):
                torch.__future__.set_swap_module_params_on_conversion(True)
                model.load_state_dict(model.cpu().state_dict())
                torch.__future__.set_swap_module_params_on_conversion(False)
            elif step == 3 and change == "cast":
                model.float()
            elif step == 3:
                last.data = last.data[:2].clone() if change == "shrink" else last.data.repeat(2, 1)
            clipped_step(model, optimizer, batch(step).to(last.dtype))
        return model

    assert_matches_one_process(loop, 1e-5 if change == "cast" else 1e-9)


@on_ranks(*JOBS)
@pytest.mark.parametrize("is_used", [True, False], ids=["used", "unused there"])
def test_a_parameter_that_one_rank_resizes_is_named(is_used):
    model = nn.ParameterDict({name: nn.Parameter(torch.zeros(40)) for name in "abcd"})
    optimizer = hvd.DistributedOptimizer(optim.SGD(model.parameters(), 1.0), model.named_parameters())
    for step in range(3):
        optimizer.zero_grad()
        is_odd = step == 2 and hvd.rank() == 1
        if is_odd:
            model["d"].data = torch.zeros(7)
        loss = sum(each.sum() for name, each in model.items() if is_used or not is_odd or name != "d")
        if step < 2:
            loss.backward()
            optimizer.step()
            del loss  # or its graph would keep the old shape
    with pytest.raises(MismatchError, match=r"'d', the shape is \[40\] on ranks? 0.* but \[7\] on rank 1"):
        loss.backward()


@on_ranks(*JOBS)
def test_lazy_layers_wrapped_before_their_first_batch():
    def loop(wrap, batch):
        model = nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.LazyLinear(1))
        optimizer = wrap(optim.SGD(model.parameters(), 0.1), model)
        for step in range(3):
            clipped_step(model, optimizer, batch(step))
        return model

    assert_matches_one_process(loop)


@on_ranks(*JOBS)
@pytest.mark.parametrize("size", [3, 5000])
def test_conjugated_gradients(size):
    def loop(wrap, batch):
        model = nn.ParameterList([torch.randn(4, size, dtype=torch.complex128) for _ in range(3)])
        optimizer = wrap(optim.SGD(model.parameters(), 0.1, foreach=False), model)
        for step in range(3):
            optimizer.zero_grad()
            rows = torch.complex(batch(step), batch(step + 7))
            (
                rows @ model[0].conj() + rows @ model[1] + (rows[:, :, None] * model[2]).conj().sum(1)
            ).abs().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=False)
            optimizer.step()
        return model

    assert_matches_one_process(loop)


@on_ranks(*JOBS)
@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_penalty_on_the_reduced_gradients():
    def loop(wrap, batch):
        model = mlp(4, 8, 8, 1)
        optimizer = wrap(optim.SGD(model.parameters(), 0.1), model)
        for step in range(4):
            optimizer.zero_grad()
            model(batch(step)).square().mean().backward(create_graph=step != 1)
            if step > 1:
                penalty = sum(each.grad.square().sum() for each in model.parameters())
                optimizer.zero_grad()
                penalty.backward()
            optimizer.step()
        return model

    assert_matches_one_process(loop)


@on_ranks(SHM2)
def test_a_hessian_product_through_reduced_gradients_is_refused():
    weight, optimizer = one_weight()
    (hvd.rank() * weight.exp()).sum().backward(create_graph=True)
    assert weight.grad.item() == 0.5
    with pytest.raises(RuntimeError, match=r"create_graph.*hvd\.allreduce"):
        torch.autograd.grad(weight.grad.sum(), weight)
    optimizer.zero_grad()


@pytest.mark.slow
@on_ranks(SHM2, GLOO2)
def test_compiled_autograd():
    def loop(wrap, batch):
        model = mlp(4, 8, 8, 1)
        optimizer = wrap(optim.SGD(model.parameters(), 0.1), model)
        torch.compiler.reset()
        with torch._dynamo.config.patch(compiled_autograd=True):
            both_passes = torch.compile(lambda rows: model(rows).square().mean().backward(), backend="eager")
            for step in range(3):
                optimizer.zero_grad()
                both_passes(batch(step))
                both_passes(batch(step + 9))
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
                optimizer.step()
        return model

    is_refused = torch.__version__ < "2.5"
    with pytest.raises(ValueError, match="Upgrade PyTorch") if is_refused else contextlib.nullcontext():
        assert_matches_one_process(loop)


class Lookback(optim.SGD):
    """Reads the gradients before it calls its closure, as a sharpness-aware optimizer does."""

    def step(self, closure):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(parameter.grad.sign(), alpha=0.01)
        super().step(closure)


@on_ranks(*JOBS)
@pytest.mark.parametrize("options", [{"backward_passes_per_step": 3}, {"wait_in_backward": False}], ids=str)
def test_an_optimizer_that_reads_gradients_before_its_closure(options):
    def loop(wrap, batch):
        model = mlp(4, 8, 1)
        optimizer = wrap(Lookback(model.parameters(), 0.1), model, **options)
        for step in range(3):

            def closure(step=step):
                optimizer.zero_grad()
                model(batch(step)).square().mean().backward()

            closure()
            optimizer.step(closure)
        return model

    assert_matches_one_process(loop)


@on_ranks(SHM2)
@pytest.mark.parametrize("edit", ["powers of two", "flip", "swap two", "signs"])
def test_edits_that_keep_the_sum_of_the_bits_are_noticed(edit):
    weight = nn.Parameter(torch.zeros(1024))
    optimizer = hvd.DistributedOptimizer(optim.SGD([weight], 1.0))
    (weight * torch.arange(1.0, 1025)).sum().backward()
    gradient = weight.grad.mul_(1)
    if hvd.rank() == 1:
        swapped = gradient[[1, 0, *range(2, 1024)]]
        gradient.copy_(
            {"powers of two": gradient / 2, "flip": gradient.flip(0), "swap two": swapped}.get(edit, -gradient)
        )
    optimizer.step()
    assert_replicas_identical(weight.detach())


@on_ranks(SHM2)
def test_a_broadcast_keeps_the_objects_that_others_hold():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = optim.Adam([weight], torch.tensor(1.0 + hvd.rank()))
    (weight * (1 + hvd.rank())).sum().backward()
    optimizer.step()

    def held():
        group, state = optimizer.param_groups[0], optimizer.state[weight]
        return [optimizer.param_groups, group, group["params"], group["lr"], optimizer.state, state, state["exp_avg"]]

    before = held()
    hvd.broadcast_optimizer_state(optimizer, 0)
    assert list(map(id, held())) == list(map(id, before))
    assert before[3].item() == 1 and before[-1].item() == pytest.approx(0.1)


class WarmUp(optim.lr_scheduler.LRScheduler):
    """Its state holds another scheduler, and through that the optimizer."""

    def __init__(self, optimizer, after, history):
        self.after, self.history = after, history
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        self.history.append(self.last_epoch)
        if self.last_epoch > 1:
            self.after.step()


@on_ranks(SHM2)
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_sync_and_a_restore_keep_what_is_inside_a_scheduler():
    _, optimizer = one_weight()
    inner, history, seen = optim.lr_scheduler.StepLR(optimizer, 1, 0.5), [], [hvd.rank()]
    scheduler = WarmUp(optimizer, inner, history)
    state = hvd.elastic.TorchState(optimizer=optimizer, scheduler=scheduler, seen=seen)
    for _ in range(2 if hvd.rank() == 0 else 0):
        scheduler.step()
    state.sync()
    assert seen == [0] and state.seen is seen
    scheduler.step()
    seen.append("undone")
    state.restore()
    scheduler.step()
    assert scheduler.after is inner and inner.optimizer is optimizer and scheduler.history is history
    assert (history, inner.last_epoch, optimizer.param_groups[0]["lr"], seen) == ([0, 1, 2, 3], 2, 0.25, [0])


@on_ranks(SHM2)
def test_a_distributed_checkpoint_finds_the_state_of_a_fresh_optimizer():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model = mlp(4, 1)
    optimizer = hvd.DistributedOptimizer(optim.AdamW(model.parameters()), model.named_parameters())
    hvd.broadcast_optimizer_state(optimizer, 0)
    assert not optimizer.state_dict()["state"] and model[0].weight.grad is not None
    assert "exp_avg" in get_optimizer_state_dict(model, optimizer)["state"]["0.weight"]


@on_ranks(SHM2)
def test_dtensor_parameters_are_refused():
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        weight = nn.Parameter(DTensor.from_local(torch.ones(2), DeviceMesh("cpu", [0])))
        with pytest.raises(ValueError, match=r"DTensor.*FSDP2"):
            hvd.DistributedOptimizer(optim.SGD([weight], 1.0))
    finally:
        dist.destroy_process_group()


@on_ranks(SHM2)
def test_assigned_gradients_are_reduced_after_a_step_that_a_scaler_skipped():
    weight, optimizer = one_weight()
    scaler = torch.amp.GradScaler("cpu")
    for slope in (torch.inf, 1 + 2 * hvd.rank()):
        (weight.grad,) = torch.autograd.grad(scaler.scale((slope * weight).sum()), weight)
        scaler.step(optimizer)
        scaler.update()
    assert weight.item() == -2


@on_ranks(SHM2)
def test_a_local_pass_through_another_optimizer_leaves_this_one_synchronized():
    (weight, optimizer), (other, others) = one_weight(), one_weight()
    weight.sum().backward()
    optimizer.synchronize()
    with others.no_sync():
        for _ in range(hvd.rank()):
            other.sum().backward()
    with optimizer.skip_synchronize():
        optimizer.step()
    assert hvd.allreduce(weight.detach()).item() == -1


@on_ranks(SHM2)
def test_local_sgd_averages_a_weight_that_was_frozen_in_the_period():
    weight, optimizer = one_weight(average_weights_every=5)
    (hvd.rank() * weight).sum().backward()
    optimizer.step()
    weight.requires_grad_(False)
    optimizer.average_weights()
    assert weight.item() == -0.5


@on_ranks(SHM2, GLOO2)
def test_the_python_calls_of_a_usual_step_do_not_grow_with_the_model():
    def calls_in_a_step(tensors):
        weights = nn.ParameterList(torch.ones(3) for _ in range(tensors))
        optimizer = hvd.DistributedOptimizer(optim.SGD(weights.parameters(), 0.1), groups=2)
        calls = []

        def note(frame, event, _):
            if event == "call" and "_gradients" in frame.f_code.co_filename:
                calls.append(frame.f_code.co_name)

        for step in range(7):  # The checks do nothing in step 7.
            sys.setprofile(note if step == 6 else None)
            optimizer.zero_grad()
            torch.stack(list(weights)).sum().backward()
            optimizer.step()
        sys.setprofile(None)
        return collections.Counter(calls)

    more = calls_in_a_step(400) - calls_in_a_step(4)
    assert more.total() < 100, more


@on_ranks(SHM2, GLOO2)
def test_a_gradient_that_the_script_has_kept_is_never_overwritten():
    weights = nn.ParameterList(torch.ones(3) for _ in range(4))
    optimizer, kept = hvd.DistributedOptimizer(optim.SGD(weights.parameters(), 0.1)), []
    for step in range(5):
        optimizer.zero_grad()
        (torch.stack(list(weights)).sum() * step).backward()
        kept.append(weights[1].grad if step % 2 else weights[1].grad.detach()[:2])
        optimizer.step()
    assert [gradient[0].item() for gradient in kept] == list(range(5))
