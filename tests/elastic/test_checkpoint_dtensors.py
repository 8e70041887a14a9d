"""Checkpoints of FSDP2 and other DTensor state."""

import re

import pytest
import torch

from ranks import run_script

# Every rank takes the same rows, so that the gradients do not depend on the number of ranks.
MODEL = """
    def build():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3)).double()
        model.register_buffer("seen", torch.zeros(()))
        return model

    def step(model, optimizer, number):
        rows = torch.randn(4, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(number))
        optimizer.zero_grad()
        model(rows).square().mean().backward()
        optimizer.step()
        model.seen += 1
"""
SCRIPT = f"""{MODEL}
    import torch.distributed as dist
    from torch.distributed import tensor as dtensor
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    hvd.init_process_group()
    layout, model = os.environ["LAYOUT"], build()
    mesh = dist.init_device_mesh("cpu", (hvd.size(),))
    if layout != "fsdp":
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    if layout == "tensor":
        parallelize_module(model, mesh["inner"], {{"0": ColwiseParallel(), "2": RowwiseParallel()}})
    for module in model[0], model:
        fully_shard(module, mesh=mesh["outer"] if layout == "tensor" else mesh)
    optimizer = torch.optim.AdamW(model.parameters(), float(os.environ.get("RATE", 0.01)))
    total = dtensor.zeros(7, device_mesh=mesh, placements=[dtensor.Shard(0)] * mesh.ndim)
    ramp = dtensor.distribute_tensor(torch.arange(7.0), mesh, total.placements)
    state = hvd.elastic.TorchState(model, optimizer, total=total, steps=0)

    @hvd.elastic.run
    def train(state):
        print("STARTS AT", state.steps)
        while state.steps < 12:
            step(model, optimizer, 99)
            state.restore()
            step(model, optimizer, state.steps)
            total.add_(ramp)
            state.steps += 1
            state.commit()
            name, _, at = os.environ.get("STOP", "").partition(" ")
            if at == str(state.steps) and hvd.rank() == 1 and not os.path.exists(name + at):
                open(name + at, "w").close()
                os.kill(os.getpid(), getattr(signal, name))

    train(state)
    whole = {{name: value.full_tensor() for name, value in model.state_dict().items() if name != "seen"}}
    assert total.full_tensor().tolist() == [12.0 * number for number in range(7)] and model.seen == 12
    if hvd.rank() == 0:
        torch.save(whole, "result.pt")
"""
SAVING = ["--checkpoint-dir", "saved", "--no-checks"]


def assert_weights_of_one_process(folder, rate_at=lambda number: 0.01):
    names = {"torch": torch}
    exec(f"if True:{MODEL}", names)
    model = names["build"]()
    optimizer = torch.optim.AdamW(model.parameters())
    for number in range(12):
        optimizer.param_groups[0]["lr"] = rate_at(number)
        names["step"](model, optimizer, number)
    torch.testing.assert_close(torch.load(folder / "result.pt"), dict(model.named_parameters()), rtol=1e-9, atol=1e-12)


def start_of(output):
    (step,) = set(re.findall(r"STARTS AT (\d+)", output))
    return int(step)


def test_a_checkpoint_resumes_on_other_ranks_and_meshes_with_a_changed_rate(tmp_path):
    starts = []
    runs = [(2, "fsdp", "SIGTERM 2"), (4, "hybrid", "SIGTERM 5"), (4, "tensor", "SIGTERM 8"), (3, "fsdp", "")]
    for ranks, layout, stop in runs:
        code, output = run_script(
            tmp_path, SCRIPT, ranks, SAVING, LAYOUT=layout, STOP=stop, RATE=f"0.0{1 + (not stop)}"
        )
        assert bool(code) == bool(stop), output
        starts.append(start_of(output))
        if ranks == 2:
            (checkpoint,) = (tmp_path / "saved").glob("checkpoint-*")
            shards = [torch.load(checkpoint / f"rank-{rank}.pt")["values"]["model"]["0.weight"] for rank in (0, 1)]
            assert [(shard["roundel.shard"].shape, shard["offsets"][0]) for shard in shards] == [
                ((4, 5), 0),
                ((4, 5), 4),
            ]
    assert starts == [0, 3, 6, 9]
    assert_weights_of_one_process(tmp_path, lambda number: 0.01 if number < 9 else 0.02)


@pytest.mark.parametrize("hosts", [[], ["--min-np", "2", "-H", "127.0.0.1:1,127.0.0.2:1,127.0.0.3:1"]])
def test_a_lost_worker_restarts_the_job_from_its_checkpoint(tmp_path, hosts):
    flags = [*SAVING, *hosts, "--checkpoint-every", "0", "--max-restarts", "1"]
    code, output = run_script(tmp_path, SCRIPT, 3, flags, LAYOUT="fsdp", STOP="SIGKILL 8")
    assert code == 0 and "resuming from" in output, output
    assert_weights_of_one_process(tmp_path)


def test_a_sync_keeps_each_shard_and_refuses_what_it_could_not_store(tmp_path):
    body = """
        import pytest, torch.distributed as dist
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

        hvd.init_process_group()
        mesh = dist.init_device_mesh("cpu", (2,))
        def own(placement):
            return DTensor.from_local(torch.full((2,), 1.0 + hvd.rank()), mesh, [placement])

        state = hvd.elastic.TorchState(sharded=own(Shard(0)), replicated=own(Replicate()))
        state.sync()
        assert state.sharded.full_tensor().tolist() == [1, 1, 2, 2] and state.replicated.to_local().tolist() == [1, 1]
        with pytest.raises(ValueError, match="no Partial"):
            hvd.elastic.TorchState(sums=own(Partial())).sync()
        with pytest.raises(ValueError, match="state.mixed mixes DTensors with other values"):
            hvd.elastic.TorchState(mixed=[own(Shard(0)), 1]).sync()
    """
    assert run_script(tmp_path, body) == (0, "")
