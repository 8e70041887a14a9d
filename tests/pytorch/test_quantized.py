"""8-bit and 4-bit gradients. In the Gloo jobs each rank counts as a host."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from reference import assert_matches_one_process, assert_replicas_identical, batches, fit, mlp, own_device
from torch import nn, optim

import horovod.torch as hvd
from horovod._core import LevelsByAlltoall
from horovod._core.transport.gloo import Gloo
from horovod.torch._compressors.blocks import BlockFormat
from ranks import GLOO2, GLOO3, HOSTS3, SHM2, Job, on_ranks

CUDA = Job(2, "gloo", "always", device="cuda"), Job(3, "auto", "always", "aba", "cuda")
both = pytest.mark.parametrize("kind", ["int8", "int4"])


def build(kind, length=1000, **options):
    weight = nn.Parameter(torch.zeros(length, device=own_device()))
    codec = getattr(hvd.Compression, kind)()
    return weight, hvd.DistributedOptimizer(optim.SGD([weight], 1.0), [("w", weight)], compression=codec, **options)


def noise(length, rank, step=0):
    return torch.randn(length, generator=torch.Generator().manual_seed(100 * step + rank)).to(own_device())


def step_with(weight, optimizer, gradient):
    optimizer.zero_grad()
    (weight * gradient).sum().backward()
    optimizer.step()


@pytest.mark.parametrize(("bits", "length"), [(8, 256), (4, 64)])
@pytest.mark.parametrize("scale", [0, 1e-30, 1, 1e30])
def test_a_message_and_its_remainder_add_up_to_the_values(bits, length, scale):
    blocks = BlockFormat(bits, length)
    values = noise(5 * blocks.unit_length, 0) * scale
    remainder, message, decoded = values.clone(), torch.empty(5 * blocks.unit_bytes, dtype=torch.uint8), values.clone()
    blocks.encode(remainder, message, torch.empty_like(values))
    blocks.decode(message, decoded, 1)
    torch.testing.assert_close(decoded + remainder, values, rtol=0, atol=1e-6 * scale)
    largest = values.view(-1, length).abs().amax(1, keepdim=True)
    assert (remainder.view(-1, length).abs() <= 0.51 * largest / (2 ** (bits - 1) - 1)).all()


@both
@pytest.mark.parametrize("length", [1, 1000, 600_001])
@on_ranks(GLOO2, GLOO3, HOSTS3, *CUDA)
def test_nothing_is_lost_and_every_rank_gets_the_same_bits(kind, length):
    weight, optimizer = build(kind, length)
    exact = torch.zeros_like(weight)
    for step in range(4):
        step_with(weight, optimizer, noise(length, hvd.rank(), step))
        exact -= sum(noise(length, rank, step) for rank in range(hvd.size())) / hvd.size()
    assert_replicas_identical(weight.detach())
    assert 0 < (weight - exact).abs().max() < (0.05 if kind == "int8" else 0.8)
    unsent = hvd.allreduce(optimizer._stepper.options.compression.state_dict()["remainders"]["w"])
    torch.testing.assert_close(weight.detach() - unsent, exact, rtol=0, atol=1e-5)


@both
@on_ranks(SHM2)
def test_nothing_is_quantized_inside_a_host(kind):
    def loop(wrap, batch):
        model = mlp(4, 8, 1)
        codec = getattr(hvd.Compression, kind)()
        return fit(model, wrap(optim.SGD(model.parameters(), 0.1), model, compression=codec), batch, range(3))

    assert_matches_one_process(loop)


@pytest.mark.parametrize(("kind", "share"), [("int8", 0.253), ("int4", 0.134)])
@on_ranks(GLOO2, GLOO3)
def test_a_host_sends_less_than_twice_the_quantized_size(kind, share):
    weight, optimizer = build(kind, 2**16)
    with (
        mock.patch.object(Gloo, "start_alltoall", autospec=True, side_effect=Gloo.start_alltoall) as parts,
        mock.patch.object(Gloo, "start_allgather", autospec=True, side_effect=Gloo.start_allgather) as sums,
    ):
        step_with(weight, optimizer, noise(2**16, hvd.rank()))
    sent = parts.call_args.args[1].nbytes + sums.call_args.args[1].nbytes * (hvd.size() - 1)
    assert sent == pytest.approx(share * weight.nbytes * 2 * (hvd.size() - 1) / hvd.size(), rel=0.02)


@pytest.mark.parametrize("kind", ["int8", "int4", "powersgd"])
@on_ranks(GLOO2, HOSTS3, *CUDA)
def test_a_step_that_overflows_leaves_nothing_behind(kind):
    weights = nn.ParameterList(torch.zeros(40, 40) for _ in range(3)).to(own_device())
    codec, scaler = getattr(hvd.Compression, kind)(), torch.amp.GradScaler(own_device().type, 2.0)
    optimizer = hvd.DistributedOptimizer(optim.SGD(weights.parameters(), 1.0), compression=codec)
    for step in range(4):
        gradients = [noise(1600, hvd.rank(), step).view(40, 40) for _ in weights]
        if (step, hvd.rank()) == (2, 1):
            gradients = [gradients[0] * 1e30, gradients[1] * torch.inf, gradients[2] * 1e30]
        optimizer.zero_grad()
        scaler.scale(
            sum((weight * gradient).sum() for weight, gradient in zip(weights, gradients, strict=True))
        ).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 1 and all(weight.abs().max() < 30 for weight in weights)
    assert_replicas_identical(weights.state_dict())


@both
@pytest.mark.parametrize(
    "options", [{}, {"backward_passes_per_step": 2}, {"shard_state": True}, {"op": hvd.Sum}], ids=str
)
@on_ranks(GLOO2)
def test_accumulation_clipping_sharding_and_join(kind, options):
    def train(compression):
        torch.manual_seed(0)
        model, batch = mlp(4, 64, 1), batches([hvd.rank()])
        plain = optim.SGD(model.parameters(), 0.02, momentum=0.5)
        optimizer = hvd.DistributedOptimizer(plain, model.named_parameters(), compression, **options)
        for step in range(6 + 2 * hvd.rank()):
            optimizer.zero_grad()
            for turn in range(2):
                model(batch(2 * step + turn)).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        hvd.join()
        return model.state_dict()

    ours = train(getattr(hvd.Compression, kind)())
    assert_replicas_identical(ours)
    torch.testing.assert_close(ours, train(hvd.Compression.none), rtol=0, atol=5e-4 if kind == "int8" else 8e-3)


@pytest.mark.parametrize("kind", ["int8", "int4", "powersgd"])
@pytest.mark.parametrize("how", ["pickle", "restore"])
@on_ranks(GLOO2)
def test_training_goes_on_with_the_same_bits(kind, how):
    torch.manual_seed(0)
    model, batch = mlp(4, 40, 40, 1), batches([hvd.rank()])
    codec = getattr(hvd.Compression, kind)()
    optimizer = hvd.DistributedOptimizer(optim.SGD(model.parameters(), 0.1), model.named_parameters(), codec)
    state = hvd.elastic.TorchState(model, optimizer)
    fit(model, optimizer, batch, range(3))
    state.commit()
    pickled = pickle.dumps((model, optimizer))
    expected = copy.deepcopy(fit(model, optimizer, batch, range(3, 6)).state_dict())
    if how == "pickle":
        model, optimizer = pickle.loads(pickled)
    else:
        state.restore()
    torch.testing.assert_close(fit(model, optimizer, batch, range(3, 6)).state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["gloo", "roundel"])
@on_ranks(SHM2, GLOO2, HOSTS3, *CUDA)
def test_a_ddp_script_gets_them_with_one_call(backend):
    def train(has_hook):
        torch.manual_seed(0)
        model = nn.parallel.DistributedDataParallel(mlp(4, 64, 64, 1).to(own_device()), bucket_cap_mb=0.002)
        if has_hook:
            model.register_comm_hook(*hvd.Compression.int8().ddp_hook())
        return fit(model, optim.SGD(model.parameters(), 0.1), batches([hvd.rank()]), range(5)).state_dict()

    hvd.init_process_group() if backend == "roundel" else start_gloo()
    try:
        ours, exact = train(True), train(False)
    finally:
        dist.destroy_process_group()
    assert_replicas_identical(ours)
    torch.testing.assert_close(ours, exact, rtol=0, atol=1e-3)
    is_one_host = len(hvd.global_process_set._engine.communicator.hosts) == 1
    assert is_one_host == all(torch.allclose(ours[name], exact[name], rtol=0, atol=1e-7) for name in ours)


def start_gloo():
    path = hvd.broadcast_object(f"/tmp/roundel-test-store-{torch.seed()}")
    dist.init_process_group("gloo", f"file://{path}", rank=hvd.rank(), world_size=hvd.size())


def test_hosts_whose_ranks_are_interleaved_unevenly():
    def start(source, target, outgoing, incoming):
        seen.extend([source.tolist(), outgoing])
        target.copy_(torch.tensor([20, 30]))
        return mock.Mock()

    seen, target = [], torch.empty(2, dtype=torch.int64)
    LevelsByAlltoall(start, [[0, 3], [1, 2]], 3).start_alltoall(torch.tensor([3, 2]), target, [1, 1], [1, 1])
    assert seen == [[2, 3], [0, 0, 1, 1]] and target.tolist() == [30, 20]


@on_ranks(SHM2)
def test_a_missing_call_and_a_plain_allreduce_are_refused():
    with pytest.raises(ValueError, match=r"Compression\.int8\(\)"):
        hvd.DistributedOptimizer(optim.SGD([nn.Parameter(torch.ones(1))], 1.0), compression=hvd.Compression.int8)
    with pytest.raises(ValueError, match="serves only a DistributedOptimizer"):
        hvd.allreduce(torch.ones(1), compression=hvd.Compression.int4())


def test_a_compressor_refuses_the_state_of_another_kind():
    quantized, low_rank = hvd.Compression.int8(), hvd.Compression.powersgd()
    for compressor, other in (quantized, low_rank), (low_rank, quantized):
        with pytest.raises(ValueError, match="of one like it"):
            compressor.load_state_dict(other.state_dict())
