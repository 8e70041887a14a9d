import copy
import itertools

import pytest
import torch
from reference import assert_matches_one_process, fit
from torch import nn
from torch.testing import assert_close

import horovod.torch as hvd
from horovod.torch import amp
from ranks import GLOO2, SHM2, SHM3, on_ranks


@on_ranks(SHM3)
def test_it_matches_one_process():
    torch.manual_seed(0)
    options = [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]
    for option, sizes, shape in itertools.product(options, [(1, 2, 4), (0, 5, 1), (0, 0, 0)], [(3,), (3, 2, 2)]):
        plain = (nn.BatchNorm1d if len(shape) == 1 else nn.BatchNorm2d)(3, **option).double()
        for parameter in plain.parameters():
            nn.init.normal_(parameter)
        synced = amp.convert_syncbn_model(copy.deepcopy(plain))
        for training in True, True, False:
            whole = (1e6 + torch.randn(sum(sizes), *shape, dtype=torch.float64)).requires_grad_()
            part, slopes = whole.detach().split(sizes)[hvd.rank()].requires_grad_(), torch.randn_like(whole)
            expected, got = plain.train(training)(whole), synced.train(training)(part)
            expected.backward(slopes)
            got.backward(slopes.split(sizes)[hvd.rank()])
            assert_close(got, expected.split(sizes)[hvd.rank()])
            assert_close(part.grad, whole.grad.split(sizes)[hvd.rank()])
            assert_close(synced.state_dict(), plain.state_dict())
        for ours, theirs in zip(synced.parameters(), plain.parameters(), strict=True):
            assert_close(hvd.allreduce(ours.grad, op=hvd.Sum), theirs.grad)


@on_ranks(SHM3, GLOO2)
def test_training_a_converted_model():
    def loop(wrap, batch):
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Linear(8, 1))
        optimizer = wrap(torch.optim.SGD(model.parameters(), 0.1), model)
        return fit(amp.convert_syncbn_model(model) if len(batch(0)) == 4 else model, optimizer, batch, range(4))

    assert_matches_one_process(loop)


@on_ranks(SHM2)
def test_half_inputs_whose_squares_do_not_fit():
    torch.manual_seed(0)
    for dtype in torch.float16, torch.bfloat16:
        whole = (1000 * torch.randn(8, 2, 3, 3)).to(dtype).contiguous(memory_format=torch.channels_last)
        with torch.autocast("cpu", dtype):
            got = hvd.SyncBatchNorm(2)(part := whole.chunk(2)[hvd.rank()].requires_grad_())
        assert_close(got, nn.BatchNorm2d(2)(whole.float()).chunk(2)[hvd.rank()].to(dtype))
        got.sum().backward()
        assert got.is_contiguous(memory_format=torch.channels_last) and part.grad.abs().max() < 1e-6


@on_ranks(SHM2, GLOO2)
def test_beside_a_joined_rank():
    if hvd.rank() == 0:
        rows, slopes = torch.randn(5, 2, requires_grad=True), torch.randn(5, 2)
        got, expected = hvd.SyncBatchNorm(2)(rows), nn.BatchNorm1d(2)(rows)
        assert_close(
            (got, torch.autograd.grad(got, rows, slopes)), (expected, torch.autograd.grad(expected, rows, slopes))
        )
    hvd.join()


@on_ranks(SHM2)
def test_bad_input():
    with pytest.raises(ValueError, match=r"\(N, 2, ...\), and got \[4, 3\]"):
        hvd.SyncBatchNorm(2)(torch.ones(4, 3))
    with pytest.raises(ValueError, match="more than 1 value"):
        hvd.SyncBatchNorm(2)(torch.ones(hvd.rank(), 2))
    with pytest.raises(ValueError, match="lazy"):
        amp.convert_syncbn_model(nn.Sequential(nn.LazyBatchNorm1d()))


def test_conversion_keeps_tensors_and_mode():
    norm = nn.BatchNorm1d(2).eval()
    model = amp.convert_syncbn_model(nn.Sequential(norm, nn.Sequential(norm), nn.InstanceNorm1d(2)))
    for synced in model[0], model[1][0]:
        assert type(synced) is hvd.SyncBatchNorm and synced.weight is norm.weight and not synced.training
    assert type(model[2]) is nn.InstanceNorm1d
