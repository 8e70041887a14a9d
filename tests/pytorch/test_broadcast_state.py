import collections
import copy

import pytest
import torch
from reference import assert_matches_one_process, assert_replicas_identical, batches, fit, mlp
from torch import nn, optim

import horovod.torch as hvd
from horovod.common.exceptions import MismatchError
from ranks import GLOO2, SHM2, SHM3, on_ranks

OPTIMIZERS = [name for name, each in vars(optim).items() if optim.Optimizer in getattr(each, "__mro__", ())[1:]]


@on_ranks(SHM3, GLOO2)
def test_broadcast_parameters_takes_every_kind_of_listing():
    for listing in (nn.Module.state_dict, nn.Module.named_parameters, lambda model: list(model.parameters())):
        torch.manual_seed(hvd.rank())
        model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Linear(300, 300))
        model.to(memory_format=torch.channels_last)
        roots = hvd.broadcast_object({name: each.clone() for name, each in model.state_dict().items()}, 1)
        hvd.broadcast_parameters(listing(model), 1)
        torch.testing.assert_close(dict(model.state_dict()), roots, rtol=0, atol=0)


@on_ranks(SHM2)
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("trained", [False, True], ids=["fresh", "trained on the root"])
def test_optimizer_state_is_only_copied(name, trained):
    torch.manual_seed(0)
    table, unused = nn.Embedding(5, 3, sparse=name == "SparseAdam").double(), nn.Parameter(torch.ones(2, 2).double())
    optimizer = getattr(optim, name)([table.weight, unused], lr=0.01 * (1 + hvd.rank()))

    def closure():
        optimizer.zero_grad()
        (loss := table(torch.tensor([1, 2])).sin().sum()).backward()
        return loss

    for _ in range(2 * (trained and hvd.rank() == 1)):
        optimizer.step(closure)
    before = table.weight.detach().clone()
    hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    assert torch.equal(table.weight, before) and optimizer.param_groups[0]["lr"] == 0.02
    assert_replicas_identical(optimizer.state_dict()["state"])

    hvd.broadcast_parameters(table.state_dict(), 1)
    optimizer.step(closure)
    assert_replicas_identical(table.state_dict())


@on_ranks(SHM2)
def test_the_zero_gradients_of_a_fresh_optimizer_never_count():
    def loop(wrap, batch):
        model = nn.ModuleList([mlp(4, 1), mlp(4, 1), nn.Embedding(3, 1, sparse=True)])
        optimizer = wrap(optim.SGD([{"params": model[:2].parameters(), "weight_decay": 0.5}], 0.1), model)
        optimizer.add_param_group({"params": model[2].weight})
        if hasattr(optimizer, "synchronize"):
            hvd.broadcast_optimizer_state(optimizer, 0)
            assert all(not parameter.grad.any() for parameter in model.parameters())
        (model[0](batch(0)).mean() + model[2](torch.tensor([1])).square().sum()).backward()
        optimizer.step()
        assert model[2].weight.grad.is_sparse
        return model

    assert_matches_one_process(loop)


@on_ranks(SHM2)
def test_optimizers_that_differ_are_named():
    optimizer = optim.SGD([nn.Parameter(torch.ones(1)) for _ in range(1 + hvd.rank())], 0.1)
    with pytest.raises(MismatchError, match=r"\[1\] on rank 0 but \[2\] on rank 1"):
        hvd.broadcast_optimizer_state(optimizer, 0)


@on_ranks(SHM2)
def test_nested_state_keeps_its_types_through_a_broadcast_and_a_restore():
    weight = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    optimizer, pair = optim.SGD([weight], 0.1), collections.namedtuple("Pair", "values order")
    numbers = {"factors": {"left": [pair(torch.tensor([1.001]), torch.tensor([257]))]}, "codes": torch.tensor([1025])}
    if hvd.rank() == 0:
        optimizer.state.update({weight: copy.deepcopy(numbers) | {"mode": "fast"}, "count": torch.tensor(1.001)})
    hvd.broadcast_optimizer_state(optimizer, 0)
    state = hvd.elastic.TorchState(optimizer=optimizer)
    optimizer.state.clear()
    state.restore()
    assert optimizer.state[weight].pop("mode") == "fast" and optimizer.state["count"] == torch.tensor(1.001)
    assert optimizer.state[weight]["factors"]["left"][0].order == 257
    torch.testing.assert_close(optimizer.state[weight], numbers, rtol=0, atol=0)


class Shrinking(optim.Optimizer):
    """Steps another optimizer, and shrinks the weights by its own count. Its state_dict() leaves the other out."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.param_groups = inner, inner.param_groups

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["count"] = self.state[weight].get("count", 0) + 1
            weight *= 1 - 0.01 * self.state[weight]["count"]


class Bare(optim.Optimizer):
    """A wrapper that never calls the constructor of its base class."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.inner.step()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved)


@on_ranks(SHM2)
@pytest.mark.parametrize("name", ["Shrinking", "Bare"])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_wrapper_is_copied_with_the_optimizer_inside_it(name, steps_before):
    def loop(wrap, batch):
        model = mlp(4, 3, 1)
        optimizer = globals()[name](optim.SGD(model.parameters(), 0.1, momentum=0.9))
        is_alone = len(batch(0)) > 4
        if is_alone or hvd.rank() == 0:
            fit(model, optimizer, batches([7]), range(steps_before))
        wrap(optimizer, model)
        if not is_alone:
            hvd.broadcast_parameters(model.state_dict(), 0)
            hvd.broadcast_optimizer_state(optimizer, 0)
            with pytest.raises(ValueError, match="wraps another optimizer"):
                wrap(optimizer, model, shard_state="elementwise")
        optimizer.param_groups[0]["lr"] = 0.05  # The two must still share their groups.
        return fit(model, optimizer, batch, range(3))

    assert_matches_one_process(loop)


@on_ranks(SHM2)
def test_the_scale_of_a_grad_scaler_is_copied_with_the_state():
    model, scaler = mlp(4, 1), torch.amp.GradScaler("cpu", init_scale=4.0)
    hvd.broadcast_parameters(model.state_dict(), 0)
    optimizer = hvd.DistributedOptimizer(optim.SGD(model.parameters(), 0.1))
    scaler.scale(model(torch.ones(4))).sum().backward()
    scaler.step(optimizer)
    scaler.update(8.0 * (1 + hvd.rank()))
    hvd.broadcast_optimizer_state(optimizer, 1)
    assert scaler.get_scale() == 16


@on_ranks(SHM2)
@pytest.mark.parametrize("options", [{}, {"shard_state": True}, {"average_weights_every": 2}, {"op": hvd.Adasum}])
@pytest.mark.parametrize("first_broadcast", [0, 2])
def test_names_pair_parameters_that_the_ranks_list_in_other_orders(options, first_broadcast):
    outcomes = []
    for is_reversed in False, hvd.rank() == 1:
        named = {"a": nn.Parameter(torch.zeros(2)), "b": nn.Parameter(torch.full((2,), 100.0))}
        optimizer = optim.SGD(list(named.values())[:: -1 if is_reversed else 1], 0.1, momentum=0.9)
        hvd.DistributedOptimizer(optimizer, named.items(), **options)
        for step in range(4):
            if step == first_broadcast:
                hvd.broadcast_optimizer_state(optimizer, 0)
            optimizer.zero_grad()
            ((1 + hvd.rank()) * named["a"].sum() + 10 * named["b"].sum()).backward()
            optimizer.step()
        outcomes.append({name: parameter.detach() for name, parameter in named.items()})
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


@on_ranks(SHM2)
def test_parameters_in_other_groups_are_refused():
    named = {"a": nn.Parameter(torch.zeros(2)), "b": nn.Parameter(torch.ones(2))}
    groups = [{"params": [parameter]} for parameter in named.values()][:: -1 if hvd.rank() else 1]
    optimizer = hvd.DistributedOptimizer(optim.SGD(groups, 0.1), named.items())
    with pytest.raises(MismatchError, match="different groups"):
        hvd.broadcast_optimizer_state(optimizer, 0)


@on_ranks(SHM2)
def test_a_state_dict_or_a_list_in_place_of_the_object_is_named():
    with pytest.raises(ValueError, match="the optimizer itself, not a dict"):
        hvd.broadcast_optimizer_state({"state": {}}, 0)
    with pytest.raises(ValueError, match=r"must be an hvd\.ProcessSet"):
        hvd.remove_process_set([1])
