import pytest
import torch
from reference import assert_matches_one_process, assert_replicas_identical, mlp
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
