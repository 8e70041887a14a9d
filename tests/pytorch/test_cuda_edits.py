"""Gradients that a script edits on a GPU after they were reduced. See [Note: Edited gradients]."""

import contextlib

import pytest
import torch
from devices import NCCL2, THREE_RANKS, TWO_RANKS, host_waits_raise, keep_busy, run_on
from reference import own_device
from torch import nn, optim

import horovod.torch as hvd
from horovod.common.exceptions import MismatchError
from horovod.torch._gradients.checksums import sums_of_bits
from ranks import on_ranks

SLOPES = [1.0, 2.0, 3.0, 4.0]
STEADY = 4  # After this many steps with equal edits, the host no longer reads the gradients.
# None of these changes a norm. Each counts as an edit, even the one that changes no value.
EDITS = {
    "no change": lambda gradient: gradient.mul_(1),
    "all signs": lambda gradient: gradient.neg_(),
    "two signs": lambda gradient: gradient[:2].neg_(),
    "permutation": lambda gradient: gradient.copy_(gradient.flip(0)),
}
CHANGES = list(EDITS)[1:]


class Trainer:
    """One weight, whose gradient is SLOPES on every rank."""

    def __init__(self):
        hvd.shutdown()
        hvd.init()  # so that no earlier test's edits count
        self.slopes = torch.tensor(SLOPES, device=own_device())
        self.weight = nn.Parameter(torch.zeros_like(self.slopes))
        self.optimizer = hvd.DistributedOptimizer(optim.SGD([self.weight], 1.0), [("weight", self.weight)])

    def backward(self):
        self.optimizer.zero_grad()
        (self.weight * self.slopes).sum().backward()

    def step(self, edit="no change", times=1):
        """With None for `edit`, the gradient is left alone."""
        for _ in range(times):
            self.backward()
            if edit is not None:
                EDITS[edit](self.weight.grad)
            self.optimizer.step()

    def assert_weight(self, plain_steps, averaged_edit=None):
        """Compare with some plain steps, and one in which one of two ranks made an edit."""
        expected = -plain_steps * torch.tensor(SLOPES)
        if averaged_edit is not None:
            EDITS[averaged_edit](edited := torch.tensor(SLOPES))
            expected -= (edited + torch.tensor(SLOPES)) / 2
        assert self.weight.tolist() == expected.tolist()


def on_rank_1(edit, otherwise="no change"):
    return edit if hvd.rank() == 1 else otherwise


@on_ranks(*TWO_RANKS)
@pytest.mark.parametrize("edit", CHANGES)
def test_edits_that_differ_in_the_first_steps_are_averaged_from_then_on(edit):
    trainer = Trainer()
    trainer.step(on_rank_1(edit))
    trainer.assert_weight(0, edit)
    trainer.weight.data.zero_()
    trainer.step(times=STEADY)
    trainer.step(on_rank_1(edit))
    trainer.assert_weight(STEADY, edit)


@on_ranks(*TWO_RANKS)
@pytest.mark.parametrize("edit", CHANGES)
def test_a_later_edit_on_one_rank_alone_is_averaged(edit):
    trainer = Trainer()
    trainer.step(times=STEADY)
    trainer.step(on_rank_1(edit, otherwise=None))
    trainer.assert_weight(STEADY, edit)


@on_ranks(*TWO_RANKS)
@pytest.mark.parametrize("edit", CHANGES)
def test_edits_that_begin_to_differ_raise_on_every_rank(edit):
    trainer = Trainer()
    trainer.step(times=STEADY)
    trainer.step(on_rank_1(edit))
    with pytest.raises(MismatchError, match=r"gradient of 'weight' in different ways.*synchronize\(\)"):
        for _ in range(2):
            torch.cuda.synchronize()
            trainer.step()


@on_ranks(*TWO_RANKS)
def test_a_second_optimizers_first_edits_are_compared_exactly_too():
    trainer = Trainer()
    trainer.step(times=STEADY)
    weight = torch.nn.Parameter(torch.zeros(2, device=own_device()))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1.0))
    weight.sum().backward()
    weight.grad.add_(2 * hvd.rank())
    optimizer.step()
    assert weight.tolist() == [-2, -2]
    hvd.shutdown()


@on_ranks(*TWO_RANKS)
def test_edits_that_begin_to_differ_are_averaged_by_synchronize():
    trainer = Trainer()
    trainer.step(times=STEADY)
    trainer.backward()
    EDITS[on_rank_1("permutation")](trainer.weight.grad)
    trainer.optimizer.synchronize()
    with trainer.optimizer.skip_synchronize():
        trainer.optimizer.step()
    trainer.assert_weight(STEADY, "permutation")
    hvd.shutdown()


@on_ranks(*TWO_RANKS)
def test_edits_that_differ_in_the_last_step_raise_in_shutdown():
    trainer = Trainer()
    trainer.step(times=STEADY)
    trainer.step(on_rank_1("permutation"))
    with pytest.raises(MismatchError, match="in different ways"):
        hvd.shutdown()
    assert not hvd.is_initialized()


@pytest.mark.gpu
def test_edits_that_differ_in_the_last_step_fail_a_job_that_just_ends(tmp_path):
    body = f"""
        weight = torch.nn.Parameter(torch.zeros(3, device=device))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1.0))
        for step in range({STEADY} + 1):
            optimizer.zero_grad()
            weight.sum().backward()
            weight.grad.mul_(-1 if (step, hvd.rank()) == ({STEADY}, 1) else 1)
            optimizer.step()
        print("the loop ended", flush=True)
    """
    code, output = run_on(NCCL2, tmp_path, body)
    assert code != 0 and "the loop ended" in output and "MismatchError" in output, output


@on_ranks(*THREE_RANKS)
@pytest.mark.parametrize("edit", ["no change", "permutation"])
def test_the_ranks_that_have_not_joined_are_compared(edit):
    trainer = Trainer()
    trainer.step(times=STEADY)
    with contextlib.nullcontext() if edit == "no change" else pytest.raises(MismatchError, match="in different ways"):
        try:
            for each in [on_rank_1(edit), "no change", "no change"] if hvd.rank() else []:
                trainer.step(each)
                torch.cuda.synchronize()
        finally:
            hvd.join(own_device().index)  # Rank 0 raises here, once the others have joined too.
    if edit == "no change":
        steps = STEADY + 3 * 2 / 3  # The rank that has joined counts as a gradient of zero.
        torch.testing.assert_close(trainer.weight.data, -steps * trainer.slopes)
    hvd.shutdown()


@on_ranks(NCCL2)
@pytest.mark.parametrize("differs", [False, True])
def test_the_replays_of_a_cuda_graph_are_compared(differs):
    def step():
        (trainer.weight * trainer.slopes).sum().backward()
        trainer.weight.grad.mul_(sign)
        trainer.optimizer.step()

    trainer, side, graph = Trainer(), torch.cuda.Stream(own_device()), torch.cuda.CUDAGraph()
    sign = torch.ones((), device=own_device())
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    trainer.optimizer.zero_grad()
    with torch.cuda.graph(graph, stream=side):
        step()
    for replay in range(3):
        sign.fill_(-1 if differs and (replay, hvd.rank()) == (1, 1) else 1)
        graph.replay()
    trainer.assert_weight(2 if differs and hvd.rank() == 1 else 4)
    graph.reset()
    with pytest.raises(MismatchError, match="in different ways") if differs else contextlib.nullcontext():
        hvd.shutdown()


@on_ranks(NCCL2)
def test_a_graph_may_clip_the_zeros_of_an_unused_parameter():
    def step(*weights):
        optimizer.zero_grad(set_to_none=False)
        sum(weights).sum().backward()
        nn.utils.clip_grad_value_([used, unused], 0.5)
        optimizer.step()

    used, unused = (nn.Parameter(torch.zeros(1, device=own_device())) for _ in range(2))
    optimizer = hvd.DistributedOptimizer(optim.SGD([used, unused], 1.0))
    side, graph = torch.cuda.Stream(own_device()), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(used, unused)
        step(used)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        step(used)
    graph.replay()
    assert (used.item(), unused.item()) == (-1.5, -0.5)
    graph.reset()


@on_ranks(NCCL2)
@pytest.mark.parametrize("edit", ["permutation", "clipping"])
def test_equal_edits_raise_nothing_and_do_not_wait_for_the_gpu(edit):
    def step(weight, optimizer):
        optimizer.zero_grad()
        (weight * trainer.slopes).sum().backward()
        _ = nn.utils.clip_grad_norm_(weight, 1.0) if edit == "clipping" else EDITS[edit](weight.grad)
        optimizer.step()

    trainer, alone = Trainer(), nn.Parameter(torch.zeros(len(SLOPES), device=own_device()))
    for _ in range(STEADY + 2):
        step(alone, optim.SGD([alone], 1.0))
    for _ in range(STEADY):
        step(trainer.weight, trainer.optimizer)
    keep_busy(1500)
    busy = torch.cuda.current_stream().record_event()
    with host_waits_raise():
        for _ in range(2):
            step(trainer.weight, trainer.optimizer)
    assert not busy.query()
    assert trainer.weight.tolist() == alone.tolist()
    hvd.shutdown()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(4,), (64, 64), (1024, 2048), (2, 1021), (2, 2042), (1021, 1021)], ids=str)
def test_checksums_see_changes_that_keep_the_norm(shape, dtype, device):
    """Some of these shapes fill the checksums' table exactly, so that sign bits come in even numbers."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    first_negated, two_negated = values.clone(), values.clone()
    first_negated[0].neg_()
    two_negated[:2].neg_()
    sums = sums_of_bits([values])
    assert sums.equal(sums_of_bits([values.clone()]))
    for edited in (-values, first_negated, two_negated, values.flip(0), values.flip(-1), values.roll(1)):
        assert not sums.equal(sums_of_bits([edited]))
