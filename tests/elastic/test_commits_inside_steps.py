"""A commit between a backward pass and its step saves nothing, whatever reduces the gradients."""

import contextlib
import copy
import gc
import math
import warnings

import pytest
import torch
from torch import nn

import horovod.torch as hvd
from ranks import SHM2, on_ranks, run_script


class Loop:
    def __init__(self, kind):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        options = {"adasum": {"op": hvd.Adasum}, "local SGD": {"average_weights_every": 2}, "average": {}}
        if kind in options:
            hvd.DistributedOptimizer(self.optimizer, self.model.named_parameters(), **options[kind])
        self.state = hvd.elastic.TorchState(self.model, self.optimizer, batches=0)

    def loss(self, factor=1.0):
        return self.model(torch.full((2, 4), 1.0 + hvd.rank())).float().mean() * factor

    def is_commit_saved(self, warns=False):
        self.state.batches += 1
        commits = self.state._committer.commits
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            with pytest.warns(UserWarning, match="saved nothing") if warns else contextlib.nullcontext():
                self.state.commit()
        return self.state._committer.commits > commits


KINDS = ["average", "adasum", "local SGD", "plain"]


@on_ranks(SHM2)
@pytest.mark.parametrize("kind", KINDS)
def test_a_restore_goes_back_to_the_last_whole_step(kind):
    loop = Loop(kind)
    for number in range(5):
        loop.loss().backward()
        if number % 2:
            loop.optimizer.step()
        assert loop.is_commit_saved() == bool(number % 2)  # The used gradients are still there.
        if number % 2:
            loop.optimizer.zero_grad()
    loop.state.restore()
    assert loop.state.batches == 4 and loop.is_commit_saved()


@on_ranks(SHM2)
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_that_stays_unsaved_is_reported_and_a_discarded_pass_holds_nothing_back(kind):
    loop = Loop(kind)
    loop.loss().backward()
    loop.optimizer.step()
    loop.loss().backward()
    assert not loop.is_commit_saved(warns=True)
    loop.optimizer.zero_grad()
    assert loop.is_commit_saved()
    loop.loss().backward()
    loop.optimizer.zero_grad(set_to_none=False)
    assert loop.is_commit_saved()


@on_ranks(SHM2)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scaling", ["GradScaler", "amp"])
def test_a_skipped_step_is_over(kind, scaling):
    loop = Loop(kind)
    before = loop.model[0].weight.clone()
    if scaling == "amp":
        hvd.amp.initialize(loop.model, loop.optimizer, opt_level="O1", verbosity=0)
        with hvd.amp.scale_loss(loop.loss(math.inf), loop.optimizer) as scaled:
            scaled.backward()
        loop.optimizer.step()
    else:
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(loop.loss(math.inf)).backward()
        scaler.step(loop.optimizer)
    assert torch.equal(loop.model[0].weight, before) and loop.is_commit_saved()


@on_ranks(SHM2)
def test_a_gans_stray_gradients_and_a_parameter_that_is_unfrozen_later():
    maker, critic = nn.Linear(2, 2), nn.Linear(2, 1)
    loop = Loop("plain")
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (maker, critic)]
    maker.requires_grad_(False)
    loop.state = hvd.elastic.TorchState([maker, critic], optimizers, batches=0)
    maker.requires_grad_(True)
    critic(maker(torch.ones(2))).backward()
    optimizers[0].step()
    assert loop.is_commit_saved()
    maker(torch.ones(2)).sum().backward()
    assert not loop.is_commit_saved()


@on_ranks(SHM2)
def test_no_hook_outlives_its_use():
    loop = Loop("plain")
    weight = loop.model[0].weight
    assert len(weight._post_accumulate_grad_hooks) == 1
    assert not copy.deepcopy(loop.model)[0].weight._post_accumulate_grad_hooks
    del loop
    gc.collect()
    assert not weight._post_accumulate_grad_hooks


WRAPPED = """
    import contextlib, warnings
    from torch.distributed.fsdp import fully_shard

    hvd.init_process_group()
    for kind in "ddp", "ddp no_sync", "fsdp", "fsdp no_sync", "ddp compiled":
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4)
        model = fully_shard(model) if "fsdp" in kind else torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.Adam(model.parameters())
        step = torch.compile(optimizer.step, backend="eager") if "compiled" in kind else optimizer.step
        state = hvd.elastic.TorchState(model, optimizer, batches=0)
        for number in range(7):
            is_last = number % 2 == 1
            if kind == "fsdp no_sync":
                model.set_requires_gradient_sync(is_last)
            with model.no_sync() if kind == "ddp no_sync" and not is_last else contextlib.nullcontext():
                model(torch.ones(2, 4)).square().sum().backward()
            state.batches += 1
            if is_last:
                step()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                if number != 5:
                    state.commit()
            assert len(caught) == (number == 6), (kind, number, caught)
            if is_last:
                optimizer.zero_grad()
        state.restore()
        assert state.batches == 4, (kind, state.batches)
"""


@pytest.mark.parametrize("flag", ["--watch", "--no-watch"])
def test_ddp_and_fsdp2(tmp_path, flag):
    code, output = run_script(tmp_path, WRAPPED, flags=[flag])
    assert code == 0, output
