"""PyTorch's own ways of training on several ranks, on the roundel back end, beside one process."""

import copy
import tempfile

import pytest
import torch
import torch.distributed as dist
from groups import default_group, needs_the_back_end
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import horovod.torch as hvd
from ranks import GLOO2, HOSTS3, SHM2, SHM3, on_ranks

pytestmark = needs_the_back_end


def network():
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 60), nn.Tanh(), nn.Linear(60, 60), nn.Tanh(), nn.Linear(60, 4))


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


def train(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


def assert_trains_like_one_process(distribute, optimizer_for=adam, shard=None):
    """`shard` is this rank's number among those that get different rows, and how many of them there are."""
    index, count = shard or (dist.get_rank(), dist.get_world_size())
    alone, rows = network(), torch.randn(4, count, 6, 4)
    model = distribute(copy.deepcopy(alone))
    train(alone, adam(alone), rows.flatten(1, 2))
    train(model, optimizer_for(model), rows[:, index])
    assert_close(model(rows[0, 0]) + 0, alone(rows[0, 0]))
    return model, alone


def fully_shard(model, mesh):
    shard = pytest.importorskip("torch.distributed.fsdp").fully_shard
    shard(model[2], mesh=mesh)
    return shard(model, mesh=mesh)


@on_ranks()
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bucket_cap_mb": 0.001, "gradient_as_bucket_view": True},
        {"static_graph": True},
        {"find_unused_parameters": True},
    ],
    ids=["default", "small buckets", "static", "unused"],
)
def test_ddp(options):
    with default_group():
        assert_trains_like_one_process(lambda model: DistributedDataParallel(model, **options))


@on_ranks(SHM2, SHM3, GLOO2)
def test_ddp_with_a_hook_that_chains_collectives():
    def in_two_halves(_, bucket):
        first, second = bucket.buffer().div_(dist.get_world_size()).tensor_split(2)

        def finish(_):
            dist.all_reduce(second, async_op=True).get_future().wait()
            return bucket.buffer()

        return dist.all_reduce(first, async_op=True).get_future().then(finish)

    def distribute(model):
        model = DistributedDataParallel(model, bucket_cap_mb=0.001)
        model.register_comm_hook(None, in_two_halves)
        return model

    with default_group():
        assert_trains_like_one_process(distribute)


@on_ranks(SHM2)
@pytest.mark.parametrize(("is_sparse", "expected"), [(False, [-0.5, -1.5, 0]), (True, [-0.5, -0.5, 0])])
def test_ddp_with_uneven_data_or_sparse_gradients(is_sparse, expected):
    with default_group() as (rank, _):
        model = DistributedDataParallel(nn.Embedding.from_pretrained(torch.zeros(3, 1), False, sparse=is_sparse))
        optimizer = torch.optim.SGD(model.parameters(), 1)
        with model.join(enable=not is_sparse):  # PyTorch cannot combine the two.
            for _ in range(1 if is_sparse else 1 + 2 * rank):
                optimizer.zero_grad()
                model(torch.tensor([rank])).sum().backward()
                optimizer.step()
        assert model.module.weight.flatten().tolist() == expected


@on_ranks(SHM3, GLOO2)
def test_zero_redundancy_optimizer():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    with default_group():
        assert_trains_like_one_process(
            DistributedDataParallel,
            lambda model: ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01),
        )


@on_ranks(SHM2, HOSTS3)
def test_fsdp2_and_its_checkpoint():
    import torch.distributed.checkpoint as dcp

    with default_group() as (_, size), tempfile.TemporaryDirectory() as folder:
        mesh, folder = init_device_mesh("cpu", (size,)), hvd.broadcast_object(folder)
        model, alone = assert_trains_like_one_process(lambda model: fully_shard(model, mesh))
        dcp.save(model.state_dict(), checkpoint_id=folder)
        dcp.load(loaded := network().state_dict(), checkpoint_id=folder)
        assert_close(loaded, alone.state_dict())
        hvd.barrier()


@on_ranks(SHM3, GLOO2)
def test_tensor_parallelism_on_a_mesh_of_two_dimensions():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    with default_group() as (_, size):
        mesh = init_device_mesh("cpu", (1, size), mesh_dim_names=("data", "tensor"))
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        assert_trains_like_one_process(lambda model: parallelize_module(model, mesh["tensor"], plan), shard=(0, 1))


@on_ranks(SHM3, GLOO2)
def test_pipeline_parallelism():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    with default_group() as (rank, size):
        alone, rows, targets = network(), torch.randn(12, 4), torch.randn(12, 4)
        layers = slice(2 * rank, 2 * rank + 2 if rank < size - 1 else None)
        part = copy.deepcopy(alone)[layers]
        schedule = Schedule1F1B(PipelineStage(part, rank, size, torch.device("cpu")), 4, nn.functional.mse_loss)
        schedule.step(*[rows] * (rank == 0), **({"target": targets} if rank == size - 1 else {}))
        nn.functional.mse_loss(alone(rows), targets).backward()
        assert_close([each.grad for each in part.parameters()], [each.grad for each in alone[layers].parameters()])


@on_ranks(SHM3)
def test_a_horovod_script_gets_a_default_group_for_samplers_and_checkpoints():
    import torch.distributed.checkpoint as dcp

    with default_group() as (rank, size), tempfile.TemporaryDirectory() as folder:
        world = dist.group.WORLD
        hvd.init_process_group()
        assert dist.group.WORLD is world and (rank, size) == (hvd.rank(), hvd.size())
        assert list(torch.utils.data.DistributedSampler(range(6), shuffle=False)) == [rank, rank + 3]
        model, _ = assert_trains_like_one_process(
            lambda model: model, lambda model: hvd.DistributedOptimizer(adam(model), model.named_parameters())
        )
        folder = hvd.broadcast_object(folder)
        dcp.save({"model": model.state_dict(), f"own{rank}": torch.tensor(rank)}, checkpoint_id=folder)
        dcp.load(loaded := {f"own{each}": torch.tensor(-1) for each in range(size)}, checkpoint_id=folder)
        assert [each.item() for each in loaded.values()] == list(range(size))
        hvd.barrier()


@on_ranks(SHM2)
def test_a_compiled_ddp_model():
    with default_group():
        assert_trains_like_one_process(lambda model: torch.compile(DistributedDataParallel(model), backend="aot_eager"))
    torch.compiler.reset()
