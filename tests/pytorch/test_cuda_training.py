"""Training on the GPU, over NCCL and staged through the CPU."""

import contextlib
import copy
import itertools
import os
from unittest import mock

import pytest
import test_any_loop
import torch
from devices import NCCL1, NCCL2, THREE_RANKS, TWO_RANKS, host_waits_raise, keep_busy
from dispatch_counter import count_dispatches
from reference import assert_matches_one_process, assert_replicas_identical, batches, fit, mlp, own_device
from torch import nn, optim

import horovod.torch as hvd
import simgpu
from horovod.torch import amp
from ranks import on_ranks


def step(model, optimizer, rows, clip=False):
    optimizer.zero_grad()
    model(rows).square().mean().backward()
    if clip:
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()


@on_ranks(*TWO_RANKS, NCCL1)
def test_training_on_a_busy_side_stream():
    device = own_device()

    def loop(wrap, batch):
        with torch.cuda.stream(torch.cuda.Stream()):
            model = mlp(4, 300, 300, 1).to(device)
            optimizer = wrap(optim.Adam(model.parameters(), 0.01, eps=1e-3), model)
            for number in range(8):
                rows = batch(number)
                keep_busy(10 * (1 + hvd.rank()))
                step(model, optimizer, rows, clip=number % 2)
                if number == 3 and hasattr(optimizer, "synchronize"):
                    hvd.broadcast_optimizer_state(optimizer, hvd.size() - 1)
            return model.cpu()

    assert_matches_one_process(loop, 1e-7)


@on_ranks(*TWO_RANKS)
def test_a_model_whose_halves_run_on_two_streams():
    """Autograd accumulates each gradient on the stream of its forward pass, and one of the two is late."""
    device = own_device()

    def loop(wrap, batch):
        halves = nn.ModuleList([mlp(4, 3, 1), mlp(4, 3, 1)]).to(device)  # so small that a bucket spans both
        optimizer = wrap(optim.SGD(halves.parameters(), 0.1), halves)
        main, sides = torch.cuda.current_stream(), [torch.cuda.Stream(), torch.cuda.Stream()]
        for number in range(6):
            optimizer.zero_grad()
            rows, outputs = batch(number), []
            for half, side in zip(halves, sides, strict=True):
                side.wait_stream(main)
                with torch.cuda.stream(side):
                    outputs.append(half(rows))
            outputs[number % 2].register_hook(lambda _: keep_busy())
            for side in sides:
                main.wait_stream(side)
            (outputs[0] * outputs[1]).mean().backward()
            optimizer.step()
            torch.cuda.synchronize()
        return halves

    assert_matches_one_process(loop)


@on_ranks(*TWO_RANKS)
def test_gradients_that_are_dropped_in_flight_do_not_overwrite_new_tensors():
    device = own_device()
    model = mlp(4, 600, 600, 1).to(device)
    optimizer = hvd.DistributedOptimizer(optim.SGD(model.parameters(), 0.01), wait_in_backward=False)
    rows = batches([hvd.rank()])(0)
    for _ in range(4):
        keep_busy(100 * hvd.rank())  # so that rank 0's reduction ends long after it has dropped the gradients
        model(rows).sum().backward()
        model.zero_grad()
        reusers = [torch.full_like(each, 7) for each in model.parameters() for _ in range(2)]
        step(model, optimizer, rows)
        assert all((each == 7).all() for each in reusers)


@on_ranks(*TWO_RANKS)
def test_a_model_that_is_partly_on_the_cpu():
    def loop(wrap, batch):
        model = nn.ModuleList([mlp(4, 30, 30), mlp(30, 30, 1).to(own_device())])
        optimizer = wrap(optim.SGD(model.parameters(), 0.1), model)
        fit(lambda rows: model[1](model[0](rows.cpu()).to(rows.device)), optimizer, batch, range(5))
        return model

    assert_matches_one_process(loop)


@on_ranks(NCCL1, NCCL2)
@pytest.mark.parametrize("clip", [False, True], ids=["plain", "clipped"])
def test_a_steady_step_does_not_wait_for_the_gpu(clip):
    device = own_device()

    def loop(wrap, batch):
        model = mlp(4, 300, 300, 1).to(device)
        optimizer = wrap(optim.SGD(model.parameters(), 0.01, momentum=0.9), model)
        for number, rows in enumerate([batch(number) for number in range(10)]):
            with host_waits_raise() if number >= 3 else contextlib.nullcontext():
                step(model, optimizer, rows, clip)
        return model

    assert_matches_one_process(loop)


@on_ranks(NCCL2)
@pytest.mark.parametrize("compression", ["none", "fp16"])
@pytest.mark.parametrize("is_clipped", [False, True])
def test_a_steady_step_reads_nothing_and_adds_no_kernel_for_each_tensor(compression, is_clipped):
    def count_kernels(layers, is_distributed):
        model, rows = mlp(*[4] * layers).to(own_device()), torch.randn(4, 4).to(own_device())
        optimizer = optim.SGD(model.parameters(), 0.1, foreach=True)
        if is_distributed:
            hvd.DistributedOptimizer(optimizer, compression=getattr(hvd.Compression, compression))
        for _ in range(6):
            with count_dispatches() as counted:
                step(model, optimizer, rows, is_clipped)
            torch.cuda.synchronize()
        assert "_local_scalar_dense" not in counted.reads
        return len(counted.operations)

    with mock.patch.dict(os.environ, HOROVOD_FUSION_THRESHOLD=str(2**20), ROUNDEL_OVERLAP="never"):  # one bucket
        hvd.shutdown()
        hvd.init()
        few, many = (count_kernels(layers, True) - count_kernels(layers, False) for layers in (4, 16))
        hvd.shutdown()
    assert few == many <= 32


@on_ranks(NCCL1, NCCL2)
def test_a_whole_step_in_a_cuda_graph():
    def loop(wrap, batch):
        model = mlp(4, 300, 300, 1).to(own_device())
        optimizer = wrap(optim.SGD(model.parameters(), 0.01), model)
        rows, side, graph = batch(0), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            fit(model, optimizer, lambda _: rows, range(3))
        torch.cuda.current_stream().wait_stream(side)
        optimizer.zero_grad()
        with torch.cuda.graph(graph):
            model(rows).square().mean().backward()
            optimizer.step()
        for number in range(1, 5):
            rows.copy_(batch(number))
            graph.replay()
        trained = copy.deepcopy(model).cpu()
        graph.reset()  # NCCL cannot close a communicator that a graph still uses
        return trained

    assert_matches_one_process(loop)


@pytest.mark.gpu(needs_real="Triton's kernels")
@on_ranks(*TWO_RANKS)
def test_compiled_with_reduce_overhead():
    def loop(wrap, batch):
        torch.compiler.reset()
        model = mlp(4, 300, 300, 1).to(own_device())
        optimizer = wrap(optim.SGD(model.parameters(), 0.01), model)
        fit(torch.compile(model, mode="reduce-overhead"), optimizer, batch, range(6))
        return model

    assert_matches_one_process(loop)


@on_ranks(*TWO_RANKS)
@pytest.mark.parametrize("fused", [None, True], ids=["plain", "fused"])
def test_grad_scaler_skips_the_step_in_which_one_rank_overflows(fused):
    device = own_device()
    weight = nn.Parameter(torch.zeros(1, device=device))
    optimizer = hvd.DistributedOptimizer(optim.SGD([weight], 1.0, fused=fused))
    scaler = torch.amp.GradScaler(device.type, init_scale=1024)
    for number in range(8):
        optimizer.zero_grad()
        slope = torch.inf if (number, hvd.rank()) in ((1, 1), (6, 0)) else 1 + 2 * hvd.rank()
        scaler.scale(slope * weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.item(), scaler.get_scale()) == (-12, 256)


@on_ranks(*TWO_RANKS)
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_amp_skips_the_step_in_which_one_rank_overflows(level):
    device = own_device()
    model = nn.Linear(1, 1, bias=False, device=device)
    nn.init.zeros_(model.weight)
    optimizer = hvd.DistributedOptimizer(optim.SGD(model.parameters(), 1.0), model.named_parameters())
    amp.initialize(model, optimizer, opt_level=level, verbosity=0, max_loss_scale=1024)
    for number in range(8):
        optimizer.zero_grad()
        slope = torch.inf if (number, hvd.rank()) in ((1, 1), (6, 0)) else 1 + 2 * hvd.rank()
        with amp.scale_loss(slope * model(torch.ones(1, 1, device=device)).float().sum(), optimizer) as scaled:
            scaled.backward()
        optimizer.step()
    assert (model.weight.item(), [each["loss_scale"] for each in amp.state_dict().values()]) == (-12, [256])


@on_ranks(*TWO_RANKS)
@pytest.mark.parametrize("layout", ["contiguous_format", "channels_last"])
def test_sync_batch_norm_equals_batch_norm_on_all_rows(layout):
    device = own_device()
    for counts in [(3, 3), (2, 4), (0, 6)]:
        torch.manual_seed(0)
        images, slopes = torch.randn(2, 6, 5, 4, 4).to(device)
        own = slice(sum(counts[: hvd.rank()]), sum(counts[: hvd.rank() + 1]))
        plain, synced = nn.BatchNorm2d(5).to(device), hvd.SyncBatchNorm(5).to(device)
        whole = images.clone().requires_grad_()
        part = images[own].clone(memory_format=getattr(torch, layout)).requires_grad_()
        expected, got = plain(whole), synced(part)
        expected.backward(slopes)
        got.backward(slopes[own])
        totals = [hvd.allreduce(each.grad, op=hvd.Sum) for each in synced.parameters()]
        torch.testing.assert_close(
            [got, part.grad, *totals, *synced.buffers()],
            [expected[own], whole.grad[own], plain.weight.grad, plain.bias.grad, *plain.buffers()],
            rtol=1e-4,
            atol=1e-4,
        )


@on_ranks(*THREE_RANKS)
def test_every_way_of_reducing_trains_and_keeps_the_replicas_identical():
    device, kinds = own_device(), (hvd.Compression.fp16, hvd.Compression.bf16, hvd.Compression.powersgd(4))
    others = [{"op": hvd.Adasum}, {"average_weights_every": 2}, {"wait_in_backward": False}]
    for options in itertools.chain(({"compression": kind} for kind in kinds), others):
        torch.manual_seed(0)
        model, all_rows = mlp(4, 100, 100, 1).to(device), batches(range(hvd.size()))(0)
        optimizer = hvd.DistributedOptimizer(optim.SGD(model.parameters(), 0.01), model.named_parameters(), **options)
        rows, before = batches([hvd.rank()])(0), model(all_rows).square().mean().item()
        for _ in range(6):
            keep_busy(10 * hvd.rank())
            step(model, optimizer, rows)
        assert model(all_rows).square().mean() < before, options
        assert_replicas_identical(model.state_dict())


@on_ranks(*TWO_RANKS)
def test_generated_loops():
    net = test_any_loop.Net
    count = os.environ.get("GENERATED_LOOPS", "4" if simgpu.is_active() else "12")  # Simulated kernels are slow.
    with (
        mock.patch.object(test_any_loop, "Net", lambda plan: net(plan).to(own_device())),
        mock.patch.dict(os.environ, GENERATED_LOOPS=count),
    ):
        test_any_loop.test_generated_loops.__wrapped__()
