"""The checks and --detect-nan, for scripts that use DDP or FSDP2."""

import re

import pytest
from plain_jobs import run_plain

from horovod._watch.calls import HAS_HOOKS
from horovod.torch._backend import IS_SUPPORTED

START = "dist.init_process_group({!r})\nrank = dist.get_rank()\n"
needs_fsdp2 = pytest.mark.skipif(not IS_SUPPORTED, reason="FSDP2 and the back end need a later PyTorch")
WRAPPERS = [
    ("gloo", "DDP"),
    *(pytest.param(*pair, marks=needs_fsdp2) for pair in [("roundel", "DDP"), ("gloo", "sharded")]),
]


def run(folder, body, backend="gloo", **options):
    return run_plain(folder, START.format(backend) + body, **options)


@pytest.mark.parametrize(("backend", "wrap"), WRAPPERS)
def test_each_mistake_gets_one_warning_and_the_job_goes_on(tmp_path, backend, wrap):
    body = f"""
model = {wrap}(net())
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
train(model, optimizer, 25, seed=0)
optimizer.param_groups[0]["lr"] /= 1 + rank
train(model, optimizer, 10)
train(model, optimizer, 95, before_step=lambda step, rows: rows.fill_(torch.nan) if step == 40 else None)
"""
    code, output = run(tmp_path, body, backend)
    assert code == 0, output
    assert len(re.findall("After step 20, .* the same gradients.*DistributedSampler", output)) == 1, output
    assert len(re.findall(r"After step 32.*lr in param_groups\[0\] is 0.01 on rank 0 and 0.005 on rank 1", output)) == 1
    assert len(re.findall("After step 128, the weights are NaN.*--detect-nan", output)) == 1
    assert ("the replicas differ" in output) == (wrap == "DDP") and "hvd." not in output


@pytest.mark.skipif(not HAS_HOOKS, reason="this PyTorch has no hooks on groups")
def test_a_model_that_is_not_wrapped_is_named_though_its_loss_is_averaged(tmp_path):
    body = """
model = net()
train(model, torch.optim.SGD(model.parameters(), 0.1), 200, before_step=lambda *_: dist.all_reduce(torch.ones(1)))
"""
    code, output = run(tmp_path, body)
    assert code == 0 and re.search("never reduce anything.*DistributedDataParallel", output), output


def test_a_pass_that_goes_around_ddp_is_named(tmp_path):
    body = """
model = DDP(net())
with torch.no_grad():
    model(torch.ones(8))
train(model.module, torch.optim.SGD(model.parameters(), 0.1), 2)
"""
    code, output = run(tmp_path, body)
    assert code == 0 and re.search("After step 2, the replicas differ: '0.bias' on rank 1 .*`module`", output), output


SOUND = """
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook as local
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01)

def tensor_parallel(mesh):
    return parallelize_module(net(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})

def pipeline():
    part = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(part.parameters(), 0.01 * (1 + rank))
    stage = PipelineStage(part, rank, dist.get_world_size(), torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    for _ in range(200):
        optimizer.zero_grad()
        schedule.step(torch.randn(2, 8)) if rank == 0 else schedule.step(target=torch.randn(2, 8))
        optimizer.step()

def by_hand():
    model = net()
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(lambda weight: dist.all_reduce(weight.grad))
    train(model, sgd(model), 200)

def tensors():
    model = tensor_parallel(dist.init_device_mesh("cpu", (2,)))
    train(model, sgd(model), 200, seed=0)

def zero():
    model = DDP(net())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01), 40)

def post_local_sgd():
    model = DDP(net())
    model.register_comm_hook(local.PostLocalSGDState(None, dist.new_subgroups(1)[0], 3), local.post_localSGD_hook)
    train(model, PostLocalSGDOptimizer(sgd(model), PeriodicModelAverager(7, 3)), 40)

def local_sgd():
    model = DDP(net())
    with model.no_sync():
        train(model, sgd(model), 40)

def uneven():
    model = DDP(net())
    optimizer = sgd(model)
    for epoch in range(4):
        optimizer.param_groups[0]["lr"] /= 2
        with model.join():
            train(model, optimizer, 6 + 3 * rank, seed=10 * epoch + rank)

def hybrid():
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    both = sharded(tensor_parallel(mesh["tensor"]), mesh["data"])
    for model, seed in (both, rank // 2), (sharded(net(), mesh), rank):
        train(model, sgd(model), 33, seed)
"""


@needs_fsdp2
@pytest.mark.parametrize(
    ("calls", "ranks"),
    [("tensors(); by_hand(); pipeline(); zero(); post_local_sgd(); local_sgd(); uneven()", 2), ("hybrid()", 4)],
)
def test_other_kinds_of_parallelism_raise_no_alarm(tmp_path, calls, ranks):
    code, output = run(tmp_path, f"{SOUND}\n{calls}\ndist.barrier()", ranks=ranks, flags="--report")
    assert code == 0 and "The checks found no mistake." in output, output


@needs_fsdp2
def test_replicas_of_a_hybrid_shard_are_compared(tmp_path):
    body = """
model = sharded(net(), dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))
model[2].bias.detach().to_local().add_(rank == 3)
train(model, torch.optim.SGD(model.parameters(), 0.1), 2)
"""
    code, output = run(tmp_path, body, ranks=4)
    assert code == 0 and "'2.bias' on rank 3 is not what rank 1 holds" in output, output


@pytest.mark.parametrize(("backend", "wrap"), WRAPPERS)
def test_a_nan_is_traced_to_its_rank_and_step(tmp_path, backend, wrap):
    body = f"""
model = {wrap}(net())
spoil = lambda step, rows: rows.fill_(torch.nan) if (step, rank) == (4, 1) else None
try:
    train(model, torch.optim.SGD(model.parameters(), 0.1), 9, before_step=spoil)
except FloatingPointError as error:
    print(error, all(weight.isfinite().all() for weight in model.parameters()))
"""
    code, output = run(tmp_path, body, backend, flags="--detect-nan")
    found = re.findall(r"in step 5, the gradient of '2\.\w+' is NaN or infinite on rank 1\. .* True", output)
    assert code == 0 and len(found) == 2, output


def test_a_nan_is_found_in_a_closure_and_not_in_a_step_that_a_scaler_skips(tmp_path):
    body = """
model = DDP(net())
optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
scaler.scale(model(torch.full((1, 8), torch.inf)).sum()).backward()
scaler.step(optimizer)
for value in 1.0, torch.nan if rank == 0 else 1.0:
    optimizer.zero_grad()
    optimizer.step(lambda: model(torch.full((1, 8), value)).sum().backward())
"""
    code, output = run(tmp_path, body, flags="--detect-nan")
    assert code == 1 and re.search("in step 2, .* on rank 0", output) and "on rank 1. " not in output, output


@needs_fsdp2
def test_unusual_scripts_run_as_they_would_unwatched(tmp_path):
    body = """
weight = nn.Parameter(torch.eye(4).to_sparse())
optimizer = torch.optim.SGD([weight], 0.1)
for _ in range(200):
    optimizer.step()

model = DDP(net())
first = model.module[0].weight
for _ in range(3):
    train(model, torch.optim.SGD(model.parameters(), 0.1), 3)
assert not first._backward_hooks

def gradients_by_row(step, rows):
    torch.autograd.grad(model.module(rows).sum(1), [first], torch.eye(4), is_grads_batched=True)
train(model, torch.optim.SGD(model.parameters(), 0.1), 5, before_step=gradients_by_row)

with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
    model = DDP(net())
    optimizer, compiled = torch.optim.SGD(model.parameters(), 0.1), torch.compile(model, backend="aot_eager")
    for _ in range(4):
        loss = compiled(torch.randn(2, 8)).sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
            loss.backward()
        optimizer.step()
"""
    code, output = run(tmp_path, body)
    assert code == 0 and "horovodrun" not in output and "Roundel" not in output, output
