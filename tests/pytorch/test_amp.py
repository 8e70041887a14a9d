import copy
import itertools
import warnings
from unittest import mock

import pytest
import torch
from dispatch_counter import count_dispatches
from reference import assert_matches_one_process, assert_replicas_identical, mlp
from torch import nn
from torch.testing import assert_close

import horovod.torch as hvd
from horovod.torch import amp
from ranks import GLOO2, SHM2, on_ranks


def backward(loss, optimizer, **options):
    with amp.scale_loss(loss, optimizer, **options) as scaled:
        scaled.backward()


def scales():
    return [each["loss_scale"] for each in amp.state_dict().values()]


def one_weight(level, wrap_first=True, settings=(), **options):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    steps = [
        lambda: hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options),
        lambda: amp.initialize(model, optimizer, opt_level=level, verbosity=0, max_loss_scale=1024, **dict(settings)),
    ]
    for step in steps if wrap_first else reversed(steps):
        step()
    return model.weight, optimizer


@on_ranks(SHM2, GLOO2)
def test_one_rank_overflows_on_any_pass():
    compressions, ops = [hvd.Compression.none, hvd.Compression.fp16], [hvd.Average, hvd.Sum]
    groups = [(1, 1, 0), (1, 2, 0), (3, 3, 0), (3, 3, 2), (3, 2, 1)]
    cases = itertools.product(["O1", "O2"], [True, False], compressions, ops, groups, [True, False], [True, False])
    for case in cases:
        level, wrap_first, compression, op, (group, passes, bad), delay, wait = case
        options = {"compression": compression, "op": op, "backward_passes_per_step": group, "wait_in_backward": wait}
        weight, optimizer = one_weight(level, wrap_first, **options)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for step in range(3):
                optimizer.zero_grad()
                for at in range(passes):
                    slope = torch.inf if (step, at, hvd.rank()) == (1, bad, 1) else 1 + 2 * hvd.rank()
                    backward(slope * weight.sum(), optimizer, delay_unscale=delay and at < passes - 1)
                optimizer.step()
                scheduler.step()
        assert (weight.item(), scales()) == (-passes * (8 if op == hvd.Sum else 4), [512]), case


@on_ranks(SHM2, GLOO2)
def test_accumulating_and_clipping_match_one_process():
    for level, tolerance in ("O0", 1e-6), ("O1", 2e-3), ("O2", 2e-3), ("O3", 4e-3):

        def loop(wrap, batch, level=level):
            model = mlp(4, 8, 1)
            optimizer = wrap(torch.optim.SGD(model.parameters(), 0.1, 0.9), model, backward_passes_per_step=2)
            if is_wrapped := hasattr(optimizer, "synchronize"):
                amp.initialize(model, optimizer, opt_level=level, loss_scale="100.0")
            for step, passes in enumerate([2, 2, 1, 2]):
                model.zero_grad(set_to_none=step % 2 == 0)
                for at in range(passes):
                    loss = model(batch(2 * step + at)).square().mean()
                    backward(loss, optimizer) if is_wrapped else loss.backward()
                if is_wrapped and passes == 1:
                    optimizer.synchronize()
                nn.utils.clip_grad_norm_(amp.master_params(optimizer), 0.2)
                with optimizer.skip_synchronize() if is_wrapped else torch.enable_grad():
                    optimizer.step()
            return model.float()

        assert_matches_one_process(loop, tolerance, torch.float32)


@on_ranks(SHM2, GLOO2)
def test_ranks_with_different_numbers_of_passes():
    for level, fewer in itertools.product(["O1", "O2"], [0, 1]):
        weight, optimizer = one_weight(level)
        for _ in range(fewer if hvd.rank() else 2):
            backward(2 * weight.sum(), optimizer)
        if fewer:
            optimizer.synchronize()
        if fewer or not hvd.rank():
            nn.utils.clip_grad_value_(amp.master_params(optimizer), 2.5)
        with optimizer.skip_synchronize():
            optimizer.step()
        assert weight.item() == (-2.5 if fewer else -2)


@on_ranks(SHM2)
def test_join_copies_the_loss_scale():
    weight, optimizer = one_weight("O2")
    if hvd.rank() == 0:
        backward(torch.inf * weight.sum(), optimizer)
        optimizer.step()
    hvd.join()
    for _ in range(2):
        optimizer.zero_grad()
        backward(weight.sum(), optimizer)
        optimizer.step()
    assert (weight.item(), scales()) == (-2, [512])


@on_ranks(SHM2)
def test_each_loss_has_its_own_scale():
    weight, optimizer = one_weight("O2", settings={"num_losses": 2})
    for first in torch.inf, 1:
        optimizer.zero_grad()
        backward(first * weight.sum(), optimizer)
        backward(2 * weight.sum(), optimizer, loss_id=1)
        optimizer.step()
    assert (weight.item(), scales()) == (-3, [512, 1024])


def start(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8, track_running_stats=False), nn.Linear(8, 1))
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()), model.named_parameters())
    return amp.initialize(model, optimizer, opt_level="O2", loss_scale=128)


def train(model, optimizer):
    torch.manual_seed(hvd.rank())
    for _ in range(3):
        optimizer.zero_grad()
        backward(model(torch.randn(4, 4)).square().mean(), optimizer)
        optimizer.step()
    return [each.detach().clone() for each in amp.master_params(optimizer)]


@on_ranks(SHM2)
def test_master_weights_follow_broadcasts_and_checkpoints():
    model, optimizer = start(hvd.rank())
    assert [layer.weight.dtype for layer in model] == [torch.float16, torch.float32, torch.float16]
    hvd.broadcast_parameters(model.state_dict(), 0)
    assert_replicas_identical(masters := train(model, optimizer))
    assert_close(masters[0], start(0)[0][0].weight.float(), atol=0.01, rtol=0)
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    expected = train(model, optimizer)

    model, optimizer = start(7)
    if hvd.rank() == 0:
        optimizer.load_state_dict(saved[1])
        model.load_state_dict(saved[0])
    hvd.broadcast_optimizer_state(optimizer, 0)
    hvd.broadcast_parameters(model.state_dict(), 0)
    assert_close(train(model, optimizer), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("sparse", "passes"), [(False, 2), (True, 1)])  # the CPU cannot add sparse float16 tensors
def test_gradients_and_updates_too_small_for_float16(sparse, passes):
    model = nn.Embedding.from_pretrained(torch.ones(2, 2), freeze=False, sparse=sparse)
    _, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), 2.0**14), opt_level="O2")
    for _ in range(8):
        optimizer.zero_grad()
        for _ in range(passes):
            backward(model(torch.tensor([0])).sum() * 2.0**-27 / passes, optimizer)
        optimizer.step()
    assert model.weight.tolist() == [[1 - 2.0**-10] * 2, [1, 1]]


def test_lists_closures_and_the_course_of_the_scale():
    models = [nn.Linear(1, 1), nn.Linear(1, 1)]
    optimizers = [torch.optim.SGD(model.parameters(), 1.0) for model in models]
    assert amp.initialize(models, optimizers, min_loss_scale=6, max_loss_scale=16) == (models, optimizers)
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 8.0, "unskipped": 1999}})
    for slope, scale in (1, 16), (torch.inf, 8), (torch.inf, 6):
        before = [model.bias.item() for model in models]
        backward(slope * (models[0].bias + models[1].bias).sum(), optimizers)
        for optimizer in optimizers:
            assert optimizer.step(lambda: 5) == 5
            optimizer.zero_grad()
        assert [model.bias.item() + (slope == 1) for model in models] == pytest.approx(before, abs=1e-6)
        assert amp.state_dict() == {"loss_scaler0": {"loss_scale": scale, "unskipped": 0}}


def test_casts():
    class Probe(nn.Linear):
        def forward(self, rows):
            with amp.disable_casts():
                exact = super().forward(rows)
            half, wide = super().forward(rows), amp.float_function(torch.mm)
            promoted = amp.promote_function(torch.mm)(half, rows)
            results = exact, half, wide(half, half), promoted, amp.half_function(torch.neg)(rows)
            return {"sizes": [each.itemsize for each in results], "rows": half}

    model = amp.initialize(Probe(1, 1), cast_model_outputs=torch.float64)
    twin = copy.deepcopy(model)
    nn.init.constant_(twin.bias, 7)
    result = twin(rows=torch.zeros(1, 1))
    assert result["sizes"] == [4, 2, 4, 4, 2] and result["rows"].dtype == torch.float64 and result["rows"] == 7


def test_disabled():
    model, loss = nn.Linear(1, 1), torch.ones(1)
    _, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), 1.0), enabled=False, opt_level="O2")
    with amp.scale_loss(loss, optimizer) as scaled:
        assert scaled is loss and model.weight.dtype == torch.float32 and amp.state_dict() == {}


@pytest.mark.parametrize(
    "bad",
    [
        {"opt_level": "02"},
        {"loss_scale": "auto"},
        {"loss_scale": 0},
        {"keep_batchnorm_fp32": "yes"},
        {"cast_model_type": torch.int8},
        {"num_losses": 0},
        {"min_loss_scale": 2.0**30},
        {"optimizers": "sgd"},
        {"master_weights": True, "opt_level": "O1"},
    ],
    ids=str,
)
def test_a_bad_argument_is_named_and_changes_nothing(bad):
    model = nn.Linear(1, 1)
    with pytest.raises(ValueError, match=next(iter(bad))):
        amp.initialize(model, **{"opt_level": "O2"} | bad)
    assert model.weight.dtype == torch.float32


def test_misuse_after_initialize():
    model = nn.Linear(1, 1)
    optimizer, stranger = (torch.optim.SGD(model.parameters(), 1.0) for _ in range(2))
    amp.initialize(model, optimizer)
    for message, call in {
        "only once": lambda: amp.initialize(model, optimizer),
        "num_losses=1": lambda: backward(model.bias, optimizer, loss_id=1),
        "gone through": lambda: backward(model.bias, stranger),
        "loss_scaler0": lambda: amp.load_state_dict({}),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_the_counter_sees_reads_and_ignores_views():
    values = torch.ones(2)
    with count_dispatches() as counts:
        values.view(1, 2).sum().item(), values.tolist(), torch.equal(values, values)
        torch.tensor([1], device="cpu").tolist()
    assert (counts.reads, counts.operations) == (["_local_scalar_dense", "tolist", "equal"], ["sum"])


def steady_amp_step(size, level, clip, passes, **options):
    """Count amp's share of a step. The gradients are assigned, because backward() runs operations for each tensor."""
    model = nn.ParameterList(torch.ones(3) for _ in range(size))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=True)
    amp.initialize(model, optimizer, opt_level=level, **options)
    for _ in range(2):
        optimizer.zero_grad()
        loss, gradients = torch.ones(()), [torch.full_like(each, 1024) for each in model]
        with count_dispatches() as counts:
            for _ in range(passes):
                with amp.scale_loss(loss, optimizer):
                    for parameter, gradient in zip(model, gradients, strict=True):
                        parameter.grad = gradient
            if clip:
                nn.utils.clip_grad_norm_(amp.master_params(optimizer), 0.01, foreach=True)
            optimizer.step()
    return counts


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize(
    ("level", "dtype"), [("O1", None), ("O2", None), ("O2", torch.bfloat16), ("O2", torch.float64)]
)
def test_a_steady_step_reads_once_and_does_not_grow_with_the_model(level, dtype, passes, clip):
    small, large = (steady_amp_step(size, level, clip, passes, cast_model_type=dtype) for size in (2, 100))
    assert small == large and large.reads == ["tolist"]


@on_ranks(SHM2)
def test_a_distributed_step_reads_once():
    for level in "O1", "O2":
        weight, optimizer = one_weight(level)
        for _ in range(3):
            optimizer.zero_grad()
            with count_dispatches() as counts:
                backward(weight.sum(), optimizer)
                optimizer.step()
        assert (counts.reads, weight.item()) == (["tolist"], -3)


@on_ranks(SHM2)
def test_local_steps_do_not_grow_with_the_model():
    def count(size, options, synchronize):
        model = nn.ParameterList(torch.ones(3) for _ in range(size))
        plain = torch.optim.SGD(model.parameters(), 0.1, foreach=True)
        optimizer = hvd.DistributedOptimizer(plain, model.named_parameters(), **options)
        sum(each.sum() for each in model).backward()
        engine = hvd.global_process_set._engine
        # The collective itself is left out, because the CPU transport works through the tensors one by one.
        with (
            mock.patch(
                "horovod.torch._optimizer.local_steppers.Allreduce", lambda _, tensors, *args, **kwargs: tensors
            ),
            mock.patch.object(type(engine), "run", lambda _, tensors: tensors),
            mock.patch.object(optimizer._stepper.checks, "after_step"),  # the first step reads every weight
            mock.patch.object(optimizer._stepper.checks, "_compare_first_weights"),
            count_dispatches() as counts,
        ):
            optimizer.synchronize() if synchronize else optimizer.step()
        return counts

    for options, synchronize in itertools.product([{"op": hvd.Adasum}, {"average_weights_every": 1}], [False, True]):
        small, large = (count(size, options, synchronize) for size in (2, 100))
        assert small == large and len(large.reads) == synchronize


def test_overflows_in_one_step_halve_the_scale_once():
    model = nn.Linear(1, 1)
    _, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), 1.0), verbosity=0)
    before = model.bias.item()
    for _ in range(3):
        optimizer.zero_grad()
        backward(torch.inf * model.bias.sum(), optimizer)
    assert scales() == [2.0**15]
    optimizer.step()
    assert (model.bias.item(), scales()) == (before, [2.0**15])


@pytest.mark.parametrize("through_master_params", [False, True])
def test_only_overwritten_values_replace_their_masters(through_master_params, monkeypatch):
    monkeypatch.setattr("horovod.torch.amp._masters._BATCH_ELEMENTS", 10)
    exact = 1 + 2.0**-15
    model = nn.ParameterList(torch.full((1, 2, 2, 2), exact).to(memory_format=torch.channels_last) for _ in range(3))
    _, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), 1.0), opt_level="O2")
    expected = torch.full((3, 1, 2, 2, 2), exact)
    for at, parameter in enumerate(model):
        parameter.data[0, 1, 0, 1] = expected[at, 0, 1, 0, 1] = at + 2
    if not through_master_params:
        optimizer.step()
    assert torch.equal(torch.stack(list(amp.master_params(optimizer))), expected)
