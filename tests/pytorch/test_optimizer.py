import copy
import gc
import pickle
import threading
import time
import warnings
import weakref

import pytest
import torch
from reference import assert_matches_one_process, assert_replicas_identical, batches, fit, mlp, one_weight
from torch import nn, optim

import horovod.torch as hvd
from horovod.common.exceptions import MismatchError
from ranks import GLOO2, SHM2, SHM3, on_ranks


class Doubling:
    compress = staticmethod(lambda tensor: (tensor.flatten() * 2, tensor.shape))
    decompress = staticmethod(lambda tensor, shape: tensor.view(shape) / 2)


@on_ranks()
@pytest.mark.parametrize("option", ["none", "late", "predivide", "count", "lists", "custom", "fp16"])
def test_training_gives_the_weights_of_one_process(option):
    def loop(wrap, batch):
        model = mlp(4, 200, 200, 3, 1)
        options = {
            "none": {},
            "late": {"wait_in_backward": False},
            "predivide": {"gradient_predivide_factor": 1.5},
            "count": {"num_groups": 3},
            "lists": {"groups": [list(model[0].parameters()), [model[2].bias, model[4].weight]]},
            "custom": {"compression": Doubling},
            "fp16": {"compression": hvd.Compression.fp16},
        }[option]
        return fit(model, wrap(optim.SGD(model.parameters(), 0.1, 0.9), model, **options), batch, range(5))

    assert_matches_one_process(loop, 1e-3 if option == "fp16" else 1e-9)


@on_ranks(SHM3, GLOO2)
def test_buckets_are_reduced_while_the_pass_runs():
    model = mlp(4, 8, 8, 8, 8, 1)
    optimizer = hvd.DistributedOptimizer(optim.SGD(model.parameters(), 0.1))
    fit(model, optimizer, batches([hvd.rank()]), [0])
    optimizer.zero_grad()
    seen = []

    def wait_for_the_last_layer(_):
        deadline = time.monotonic() + 10
        while len({*hvd.allgather_object(model[-1].bias.grad.item())}) > 1:
            assert hvd.broadcast_object(time.monotonic() < deadline)
        seen.append(True)

    hidden = model[:2](batches([hvd.rank()])(1))
    hidden.register_hook(wait_for_the_last_layer)
    model[2:](hidden).square().mean().backward()
    optimizer.step()
    assert seen


@on_ranks()
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=["Average", "Sum"])
def test_ranks_with_different_parameters_and_numbers_of_passes(op):
    """Each rank makes its own number of passes, through its own layers, and reduces a metric before it steps."""
    torch.set_default_dtype(torch.float64)

    def passes(model, step, rank):
        for turn in range((step + rank) % 3):
            yield model[(step + turn * rank) % 3](batches([rank])(step + 50 * turn)).square().mean()

    torch.manual_seed(0)
    model = nn.ModuleList(mlp(4, 5, 5, 1) for _ in range(4))
    plain = copy.deepcopy(model)
    optimizer = hvd.DistributedOptimizer(optim.AdamW(model.parameters(), 0.01), model.named_parameters(), op=op)
    reference = optim.AdamW(plain.parameters(), 0.01)
    for step in range(12):
        optimizer.zero_grad()
        for loss in passes(model, step, hvd.rank()):
            loss.backward()
        if step % 2:
            hvd.allreduce(torch.ones(1), name="metric")
        optimizer.step()
        reference.zero_grad()
        total = sum(loss for rank in range(hvd.size()) for loss in passes(plain, step, rank))
        (total / (hvd.size() if op == hvd.Average else 1)).backward()
        reference.step()
        assert [p.grad is None for p in model.parameters()] == [p.grad is None for p in plain.parameters()]
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@on_ranks()
@pytest.mark.parametrize("edit", ["clip", "data", "drop"])
def test_a_rank_that_skipped_backward_takes_the_edits_of_one_that_did_not(edit):
    weight, optimizer = one_weight()
    for _ in range(3):
        optimizer.zero_grad()
        if hvd.rank() == 1:
            (12 * weight).sum().backward()
            if edit == "drop":
                weight.grad = None
            else:
                (weight.grad if edit == "clip" else weight.grad.data).clamp_(max=1)
        optimizer.step()
    assert weight.item() == (0 if edit == "drop" else -3)


@on_ranks()
def test_edits_that_differ_between_ranks_are_averaged():
    weight, optimizer = one_weight()
    mean_rank = (hvd.size() - 1) / 2
    for edit in ("in place", "replace"):
        optimizer.zero_grad()
        (6 * weight).sum().backward()
        if edit == "in place":
            weight.grad += hvd.rank()
        else:
            weight.grad = weight.grad + hvd.rank()
        optimizer.step()
        assert weight.grad.item() == pytest.approx(6 + mean_rank)


@on_ranks()
def test_gradients_assigned_by_hand():
    first, second = nn.Parameter(torch.zeros(3)), nn.Parameter(torch.zeros(3))
    optimizer = hvd.DistributedOptimizer(optim.SGD([first, second], 1.0), op=hvd.Sum)
    first.grad, second.grad = torch.autograd.grad((first + second).sum(), [first, second])  # one expanded tensor
    optimizer.step()
    for parameter in (first, second):
        parameter.grad.data.fill_(hvd.rank())
    optimizer.step()
    assert first.tolist() == second.tolist() == [-hvd.size() - sum(range(hvd.size()))] * 3


@on_ranks()
def test_a_backward_pass_on_one_rank_alone_is_let_go():
    weight, optimizer = one_weight()
    if hvd.rank() == 0:
        (100 * weight).sum().backward()
        assert weight.grad.item() == 100
    hvd.barrier()
    optimizer.zero_grad()
    weight.sum().backward()
    optimizer.step()
    assert weight.item() == -1


@on_ranks(SHM2)
def test_a_logging_thread_does_not_release_a_pass():
    weight, _ = one_weight()
    logger = threading.Thread(target=lambda: hvd.allreduce(torch.ones(1), name="log"))
    if hvd.rank() == 1:
        logger.start()
        time.sleep(0.2)
    (weight * hvd.rank()).sum().backward()
    assert weight.grad.item() == 0.5
    if hvd.rank() == 0:
        logger.start()
    logger.join()


@on_ranks()
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=["Average", "Sum"])
def test_uneven_data_with_join(op):
    layers = nn.ParameterList(nn.Parameter(torch.zeros(40)) for _ in range(4))
    optimizer = hvd.DistributedOptimizer(optim.SGD(layers, 1.0), op=op)
    for _ in range(2):
        for _ in range(2 * hvd.rank()):
            optimizer.zero_grad()
            for _ in range(2):
                sum(3 * layer.sum() for layer in layers).backward()
            optimizer.step()
        hvd.broadcast_parameters(layers.state_dict(), hvd.join())
    total = 2 * 6 * sum(2 * rank for rank in range(hvd.size())) / (hvd.size() if op == hvd.Average else 1)
    torch.testing.assert_close(torch.cat([*layers]), torch.full((160,), -1.0 * total))


@on_ranks(SHM3, GLOO2)
def test_a_rank_may_free_its_model_before_it_joins():
    def train():
        weight = nn.Parameter(torch.zeros(40))
        optimizer = hvd.DistributedOptimizer(optim.SGD([weight], 1.0), op=hvd.Sum)
        for _ in range(3 if hvd.rank() == 0 else 1):
            optimizer.zero_grad()
            weight.sum().backward()
            optimizer.step()
        return weight.tolist()

    for _ in range(2):
        weights = train()
        gc.collect()
        hvd.join()
        assert weights == [-hvd.size() - 2 * (hvd.rank() == 0)] * 40


@on_ranks(SHM3, GLOO2)
def test_a_pass_that_raises_is_forgotten():
    def loop(wrap, batch):
        model = mlp(4, 8, 8, 8, 1)
        optimizer = wrap(optim.SGD(model.parameters(), 0.1), model)
        fit(model, optimizer, batch, [0])
        hidden = model[0](batch(9))
        hidden.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model[1:](hidden).sum().backward()
        return fit(model, optimizer, batch, [1, 2])

    assert_matches_one_process(loop)


@on_ranks(SHM3, GLOO2)
def test_stepping_from_inside_the_backward_pass():
    def loop(wrap, batch):
        model = mlp(4, 8, 1)
        optimizers = {parameter: wrap(optim.Adam([parameter], 0.1), model) for parameter in model.parameters()}

        def step(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(step)
        for number in range(3):
            model(batch(number)).square().mean().backward()
        return model

    assert_matches_one_process(loop)


@on_ranks(SHM2, SHM3)
def test_a_line_search_sees_the_loss_of_all_ranks():
    def loop(wrap, batch):
        model = mlp(4, 3, 1)
        optimizer = wrap(optim.LBFGS(model.parameters(), 10, max_iter=4, line_search_fn="strong_wolfe"), model)

        def closure():
            optimizer.zero_grad()
            (loss := (model(batch(0)) - 1).square().mean()).backward()
            return loss

        optimizer.step(closure)
        optimizer.step(closure=closure)
        return model

    assert_matches_one_process(loop, 1e-7)


@on_ranks(SHM2)
def test_the_old_recipe_reduces_once_and_warns_without_skip_synchronize():
    weight, optimizer = one_weight(op=hvd.Sum, backward_passes_per_step=2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        weight.sum().backward()
        optimizer.synchronize()
        weight.grad.mul_(2)
        with optimizer.skip_synchronize():
            optimizer.step()
    optimizer.zero_grad()
    weight.sum().backward()
    optimizer.synchronize()
    with pytest.warns(UserWarning, match="without optimizer.skip_synchronize"):
        optimizer.step()
    assert weight.item() == -6


@on_ranks(SHM2)
def test_wrapping_keeps_the_optimizer_and_fires_its_hooks_once():
    weight = nn.Parameter(torch.zeros(1))
    plain, calls = optim.Adagrad([weight], 0.5), []
    plain.register_step_post_hook(lambda *_: calls.append(1))
    scheduler = optim.lr_scheduler.StepLR(plain, 1, 0.5)
    optimizer = hvd.DistributedOptimizer(plain, backward_passes_per_step=3)
    optimizer.load_state_dict(optimizer.state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (weight * hvd.rank()).sum().backward()
        optimizer.step()
        scheduler.step()
    assert (weight.grad.item(), calls, optimizer.param_groups[0]["lr"]) == (0.5, [1], 0.25)
    assert isinstance(optimizer, optim.Adagrad) and isinstance(optimizer, hvd.optimizer._DistributedOptimizer)
    assert "horovod" in str(type(optimizer)) and optimizer.backward_passes_per_step == 3


@on_ranks(SHM2, SHM3)
@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_a_copy_is_still_distributed(how):
    def loop(wrap, batch):
        model = mlp(4, 8, 1)
        pair = model, wrap(optim.Adam(model.parameters(), 0.1), model)
        fit(*pair, batch, [0])
        return fit(*(copy.deepcopy(pair) if how == "deepcopy" else pickle.loads(pickle.dumps(pair))), batch, [1, 2])

    assert_matches_one_process(loop)


@on_ranks(SHM2, GLOO2)
def test_a_discarded_model_is_freed():
    model = mlp(4, 8, 8, 1)
    fit(model, hvd.DistributedOptimizer(optim.SGD(model.parameters(), 0.1), op=hvd.Sum), batches([0]), range(3))
    weight = weakref.ref(model[2].weight)
    del model
    gc.collect()
    assert weight() is None


@on_ranks(SHM3)
def test_a_process_set_leaves_other_ranks_local():
    pair = hvd.add_process_set([0, 2])
    weight, optimizer = one_weight(process_set=pair)
    (weight * (1 + hvd.rank() ** 2)).sum().backward()
    optimizer.step()
    assert weight.item() == (-3 if pair.included() else -2)
    hvd.remove_process_set(pair)
    with pytest.raises(ValueError, match="not registered"):
        optimizer.step()


@on_ranks(SHM2, SHM3)
def test_adasum_combines_the_changes_in_the_weights():
    weight = nn.Parameter(torch.zeros(4))
    optimizer = hvd.DistributedOptimizer(optim.Adam([weight], 0.5), op=hvd.Adasum)
    (7 * weight[hvd.rank()]).backward()  # orthogonal changes add up
    optimizer.step()
    torch.testing.assert_close(weight.detach(), -0.5 * (torch.arange(4) < hvd.size()))
    assert_replicas_identical(weight.detach())


@on_ranks(SHM2, GLOO2)
def test_models_that_differ_are_named():
    model = mlp(4, 8 + hvd.rank(), 1)
    with pytest.raises(MismatchError, match=r"shape of '0\.bias' is \[8\] on rank 0 but \[9\] on rank 1"):
        hvd.broadcast_parameters(model.state_dict(), 0)
    optimizer = hvd.DistributedOptimizer(optim.SGD(model.parameters(), 0.1), model.named_parameters())
    with pytest.raises(MismatchError, match=r"'0\.weight'.*\[8, 4\] on rank 0 but \[9, 4\] on rank 1"):
        fit(model, optimizer, batches([0]), [0])
    optimizer.zero_grad()


@on_ranks(SHM2)
def test_two_different_steps_are_never_averaged():
    weight, optimizer = one_weight()
    for _ in range(5):  # In the sixth step the checks exchange nothing.
        optimizer.step()
    weight.sum().backward()
    optimizer.synchronize()
    if hvd.rank() == 0:
        with optimizer.skip_synchronize():
            optimizer.step()
    weight.sum().backward()
    with pytest.raises(MismatchError, match="steps taken is 6 on rank 0 but 5 on rank 1"):
        optimizer.step()


@on_ranks(SHM2)
def test_bad_arguments_are_named_and_leave_the_optimizer_as_it_was():
    model = mlp(4, 1)
    named, plain = list(model.named_parameters()), optim.SGD(model.parameters(), 0.1)
    for options, words in [
        ({"named_parameters": [("same", parameter) for _, parameter in named]}, "duplicate names: same"),
        ({"named_parameters": named[:1]}, r"missing 1 .*param_groups\[0\]\[1\] of shape \[1\]"),
        ({"named_parameters": model.parameters()}, "pairs"),
        ({"backward_passes_per_step": 0}, "backward_passes_per_step"),
        ({"op": hvd.Max}, "not Max"),
        ({"op": hvd.Sum, "gradient_predivide_factor": 2}, "needs op=Average"),
        ({"groups": -1}, "groups"),
        ({"groups": [[model[0].bias], [model[0].bias]]}, r"groups\[1\]"),
        ({"compression": "fp16"}, "compression"),
        ({"process_set": [0]}, "process_set"),
    ]:
        with pytest.raises(ValueError, match=words):
            hvd.DistributedOptimizer(plain, **options)
    assert type(plain) is optim.SGD


@on_ranks(SHM2)
def test_one_gradient_can_be_reduced_by_horovods_private_name():
    weight = torch.nn.Parameter(torch.zeros(2))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1.0), compression=hvd.Compression.fp16)
    weight.grad = torch.full((2,), float(hvd.rank()))
    handle, context = optimizer._allreduce_grad_async(weight)
    assert torch.equal(hvd.Compression.fp16.decompress(hvd.synchronize(handle), context), torch.full((2,), 0.5))
