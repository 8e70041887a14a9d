import contextlib
import copy
import functools
import itertools
import pickle
from unittest import mock

import pytest
import torch
from dispatch_counter import count_dispatches
from reference import assert_matches_one_process, fit
from torch import nn
from torch.testing import assert_close

import horovod.torch as hvd
from horovod.torch import amp, sync_batch_norm
from ranks import GLOO2, SHM2, SHM3, on_ranks

FUSED_KERNELS = [
    "batch_norm_stats",
    "batch_norm_gather_stats_with_counts",
    "batch_norm_elemt",
    "batch_norm_backward_reduce",
    "batch_norm_backward_elemt",
]


class ReferenceKernels:
    """CPU versions of PyTorch's fused CUDA kernels, which also check the argument conventions of those kernels."""

    @staticmethod
    def channels_last(rows, *statistics):
        formats = torch.contiguous_format, torch.channels_last, torch.channels_last_3d
        assert rows.numel() and any(rows.is_contiguous(memory_format=each) for each in formats)
        wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
        assert all(each is None or (each.dtype == wide.dtype and each.is_contiguous()) for each in statistics)
        return wide.movedim(1, -1)

    def batch_norm_stats(self, rows, eps):
        variance, mean = torch.var_mean(self.channels_last(rows).flatten(0, -2), 0, correction=0)
        return mean, (variance + eps).rsqrt()

    def batch_norm_gather_stats_with_counts(
        self, _, means, inverse_stds, running_mean, running_var, momentum, eps, counts
    ):
        assert counts.dtype == running_mean.dtype == means.dtype and counts.shape == means.shape[:1]
        # Merging the ranks in order gives NaN if the first is empty, or if an inverse standard deviation is zero.
        total = mean = squares = 0
        for count, own_mean, inverse_std in zip(counts, means, inverse_stds, strict=True):
            share, gap = count / (total + count), own_mean - mean
            squares = squares + (inverse_std**-2 - eps) * count + gap**2 * total * share
            total, mean = total + count, mean + gap * share
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(squares / (total - 1), momentum)
        return mean, (squares / total + eps).rsqrt()

    def batch_norm_elemt(self, rows, weight, bias, mean, inverse_std, eps):
        output = (self.channels_last(rows, weight, bias, mean, inverse_std) - mean) * inverse_std
        return (output if weight is None else output * weight + bias).movedim(-1, 1).to(rows.dtype)

    def batch_norm_backward_reduce(self, gradient, rows, mean, inverse_std, weight, for_rows, for_weight, for_bias):
        assert gradient.dtype == rows.dtype and for_rows and (weight is not None or not (for_weight or for_bias))
        gradient, rows = (
            self.channels_last(each, mean, inverse_std, weight).flatten(0, -2) for each in (gradient, rows)
        )
        plain, centered = gradient.sum(0), (gradient * (rows - mean)).sum(0)
        return plain, centered, centered * inverse_std if for_weight else None, plain.clone() if for_bias else None

    def batch_norm_backward_elemt(self, gradient, rows, mean, inverse_std, weight, plain, centered, counts):
        assert counts.dtype == torch.int32 and counts.is_contiguous()
        slope = (self.channels_last(rows, mean, inverse_std, weight, plain, centered) - mean) * inverse_std**2
        result = (self.channels_last(gradient) - (plain + slope * centered) / counts.sum()) * inverse_std
        return (result if weight is None else result * weight).movedim(-1, 1).to(rows.dtype)


@contextlib.contextmanager
def cuda_code_on_the_cpu():
    library = torch.library.Library("aten", "IMPL")
    try:
        for name in FUSED_KERNELS:
            library.impl(name, getattr(ReferenceKernels(), name), "CPU")
        with mock.patch.object(sync_batch_norm, "_kernels_for", lambda _: sync_batch_norm._CudaKernels()):
            yield
    finally:
        library._destroy()


def with_both_kernels(test):
    """Run the test with the portable kernels, and then with the CUDA code."""

    @functools.wraps(test)
    def run():
        test()
        with cuda_code_on_the_cpu():
            test()

    return run


@on_ranks(SHM3)
@with_both_kernels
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
@with_both_kernels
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
@with_both_kernels
def test_beside_a_joined_rank():
    if hvd.rank() == 0:
        rows, slopes = torch.randn(5, 2, requires_grad=True), torch.randn(5, 2)
        got, expected = hvd.SyncBatchNorm(2)(rows), nn.BatchNorm1d(2)(rows)
        assert_close(
            (got, torch.autograd.grad(got, rows, slopes)), (expected, torch.autograd.grad(expected, rows, slopes))
        )
    hvd.join()


@on_ranks(SHM3)
@with_both_kernels
def test_a_gradient_penalty_matches_one_process():
    torch.manual_seed(0)
    for affine, has_head, sizes in itertools.product([True, False], [True, False], [(1, 2, 4), (0, 5, 2)]):
        head = [nn.Tanh(), nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.Tanh()] if has_head else []
        plain = nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3, affine=affine), *head).double()
        for parameter in plain.parameters():
            nn.init.normal_(parameter)
        synced = amp.convert_syncbn_model(copy.deepcopy(plain))
        whole = torch.randn(2, 7, 3, 2, dtype=torch.float64)
        for model, (rows, slopes) in (plain, whole), (synced, whole.split(sizes, 1)[hvd.rank()]):
            rows = rows.clone().requires_grad_()
            (gradient,) = torch.autograd.grad(model(rows), rows, slopes, create_graph=True)
            gradient.square().sum().backward()
        for ours, theirs in zip(synced.parameters(), plain.parameters(), strict=True):
            own, expected = (torch.zeros_like(each) if each.grad is None else each.grad for each in (ours, theirs))
            assert_close(hvd.allreduce(own, op=hvd.Sum), expected)


def count_both_passes(momentum):
    norm, rows = hvd.SyncBatchNorm(3, momentum=momentum), torch.randn(2, 5, 3).mT.requires_grad_()
    slopes = torch.ones(()).expand(rows.shape)
    with count_dispatches() as counts:
        torch.autograd.grad(norm(rows), [rows, *norm.parameters()], slopes)
    return counts


@on_ranks(SHM2)
def test_a_step_makes_no_read_and_cuda_uses_the_fused_kernels():
    for momentum in 0.1, None:
        assert count_both_passes(momentum).reads == []
        with cuda_code_on_the_cpu():
            counts = count_both_passes(momentum)
        assert counts.reads == [] and len(counts.operations) <= 30
        assert [name for name in counts.operations if name.startswith("batch_norm")] == FUSED_KERNELS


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


class NormThenTanh(nn.BatchNorm1d):
    def forward(self, rows):
        return super().forward(rows).tanh()


class CallsTheFunction(nn.BatchNorm1d):
    def forward(self, rows, shift=1.0):
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        return nn.functional.batch_norm(rows + shift, *tensors, training=self.training).relu()


class CallsTheKernel(nn.BatchNorm1d):
    def forward(self, rows):
        tensors = self.weight, self.bias, self.running_mean, self.running_var
        return torch.batch_norm(rows, *tensors, self.training, 0.3, 1e-2, False)


class Frozen(nn.BatchNorm1d):
    def forward(self, rows):
        return nn.functional.batch_norm(rows, self.running_mean, self.running_var, self.weight, self.bias)


class PyTorchsThenTanh(nn.SyncBatchNorm):
    def forward(self, rows):
        return super().forward(rows).tanh()


def hooked(features):
    layer = nn.BatchNorm1d(features)
    layer.register_forward_hook(doubled)
    return layer


def doubled(layer, inputs, output):
    return 2 * output


def assert_as_on_all_rows(synced, plain):
    torch.manual_seed(0)
    sizes = [2 + 3 * rank for rank in range(hvd.size())]
    for training in True, True, False:
        whole = torch.randn(sum(sizes), 3).requires_grad_()
        part, slopes = whole.detach().split(sizes)[hvd.rank()].requires_grad_(), torch.randn_like(whole)
        expected, got = plain.train(training)(whole), synced.train(training)(part)
        expected.backward(slopes)
        got.backward(slopes.split(sizes)[hvd.rank()])
        assert_close((got, part.grad), (expected.split(sizes)[hvd.rank()], whole.grad.split(sizes)[hvd.rank()]))
    assert_close(list(synced.state_dict().values()), list(plain.state_dict().values()))


@on_ranks(SHM2)
@with_both_kernels
def test_a_converted_layer_keeps_its_forward_and_its_hooks():
    for make in NormThenTanh, CallsTheFunction, CallsTheKernel, Frozen, hooked:
        synced = amp.convert_syncbn_model(amp.convert_syncbn_model(make(3)))
        for layer in copy.deepcopy(synced), pickle.loads(pickle.dumps(synced)), synced:
            assert_as_on_all_rows(layer, make(3))
    assert_as_on_all_rows(amp.convert_syncbn_model(PyTorchsThenTanh(3)), NormThenTanh(3))


@on_ranks(SHM2)
def test_converted_layers_can_be_compiled():
    inner = nn.Sequential(nn.Identity(), NormThenTanh(3))
    for synced in amp.convert_syncbn_model(NormThenTanh(3)), amp.convert_syncbn_model(inner), PyTorchsThenTanh(3):
        assert_as_on_all_rows(torch.compile(synced, backend="eager"), NormThenTanh(3))


@on_ranks(SHM2)
def test_a_subclass_with_statistics_of_its_own_is_refused():
    class ByHand(nn.BatchNorm1d):
        def forward(self, rows):
            return rows - rows.mean(0)

    with pytest.raises(ValueError, match=r"ByHand is a batch norm whose forward\(\) never calls"):
        amp.convert_syncbn_model(ByHand(3))(torch.ones(4, 3))


@on_ranks(SHM2)
def test_pytorchs_own_layer_needs_no_default_group():
    assert not torch.distributed.is_initialized()
    for momentum in 0.1, None:
        assert_as_on_all_rows(nn.SyncBatchNorm(3, momentum=momentum), nn.BatchNorm1d(3, momentum=momentum))
    assert_as_on_all_rows(PyTorchsThenTanh(3), NormThenTanh(3))


@on_ranks(SHM3)
def test_pytorchs_own_layer_is_told_its_process_set():
    sets = [hvd.add_process_set(ranks) for ranks in ([0, 1], [2])]
    own, rows = sets[hvd.rank() // 2], torch.full((4, 1), 2.0 * hvd.rank())
    for layer in nn.SyncBatchNorm(1, momentum=1.0), PyTorchsThenTanh(1, momentum=1.0):
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(layer.parameters(), 0.1), process_set=own)
        with pytest.raises(ValueError, match="convert_syncbn_model"):
            layer(rows)
        amp.convert_syncbn_model(layer, optimizer.process_set)(rows)
        assert layer.running_mean.item() == [1, 1, 4][hvd.rank()]
    for each in sets:
        hvd.remove_process_set(each)
