"""DistributedDataParallel in an elastic job."""

import re

import pytest
from elastic_job import HOSTS, ElasticJob

from ranks import run_script

THREE_HOSTS = ["--min-np", "2", "-H", ",".join(f"{host}:1" for host in HOSTS[:3])]
REPLACING = [*THREE_HOSTS, "--blacklist-cooldown-range", "0.1", "0.1"]


@pytest.mark.parametrize("wrapping", ["once", "inside"])
def test_kills_in_each_phase_leave_the_weights_of_one_process(tmp_path, wrapping):
    faults = [
        {"at": at, "rank": rank, "step": 2, "size": 3} for rank, at in enumerate(["backward 2", "commit", "step"])
    ]
    with ElasticJob(tmp_path, HOSTS[:3], ddp=wrapping, faults=faults) as job:
        job.audit()
    assert len(job.journal("started")) == 6


# Every rank has a gradient of its own, and the weight falls by their mean. Rank 0 is killed once, and its replacement
# must have trained before the job ends.
SCRIPT = """
    import torch.distributed as dist
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
    from torch.nn.parallel import DistributedDataParallel as DDP

    hvd.init_process_group()
    device = torch.device(os.environ["DEVICE"])
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["ROUNDEL_ELASTIC_WORKER"]) % torch.cuda.device_count())

    def wrap(**options):
        net = torch.nn.Sequential(torch.nn.BatchNorm1d(8, affine=False).eval(), torch.nn.Linear(8, 8, bias=False))
        torch.nn.init.zeros_(net[1].weight)
        net[0].eps = 1e-30
        return DDP(net.to(device), **options)

    models = [wrap(), wrap(static_graph=True), wrap(find_unused_parameters=True), wrap()]
    models[3].register_comm_hook(dist.group.WORLD, default_hooks.allreduce_hook)
    models += [wrap(), wrap()]
    models[4].register_comm_hook(*hvd.Compression.int8().ddp_hook())
    if device.type == "cuda":
        models[5]._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    else:
        state = powerSGD_hook.PowerSGDState(dist.group.WORLD, start_powerSGD_iter=2)
        models[5].register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer = torch.optim.SGD([weight for model in models for weight in model.parameters()], 1.0)
    state = hvd.elastic.TorchState(models, optimizer, expected=0.0, sizes=[])

    @hvd.elastic.run
    def train(state):
        while 2 not in state.sizes or state.sizes[-4:] != [3] * 4:
            optimizer.zero_grad()
            for model in models:
                model(torch.full((1, 8), 6.0 * hvd.rank(), device=device)).sum().backward()
                if len(state.sizes) == 4 and hvd.rank() == 0 and not os.path.exists("killed"):
                    open("killed", "w").close()
                    os.kill(os.getpid(), signal.SIGKILL)
            optimizer.step()
            state.expected -= 3.0 * (hvd.size() - 1)
            state.sizes.append(hvd.size())
            if hvd.size() == 2:
                open("dipped", "w").close()
                time.sleep(0.1)
            state.commit()

    while os.path.exists("killed") and not os.path.exists("dipped"):
        time.sleep(0.05)
    train(state)
    for model in models:
        weight = model.module[1].weight.detach().cpu()
        torch.testing.assert_close(weight, torch.full((8, 8), state.expected), rtol=1e-4, atol=0)
    print("RIGHT")
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(count=3))])
def test_a_model_keeps_its_options_and_hooks_as_workers_leave_and_join(tmp_path, device):
    code, output = run_script(tmp_path, SCRIPT, 3, [*REPLACING, "--no-checks"], DEVICE=device)
    assert code == 0 and output.count("RIGHT") == 3, output


def lose_a_worker(folder, start, group="None"):
    body = f"""
        {start}
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group={group})

        @hvd.elastic.run
        def train(state):
            if hvd.rank() == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            model(torch.ones(1)).backward()

        train(hvd.elastic.TorchState(model))
    """
    return run_script(folder, body, 3, THREE_HOSTS)


def test_a_model_on_a_group_that_has_ended_says_what_to_do(tmp_path):
    code, output = lose_a_worker(tmp_path, "hvd.init_process_group()", "torch.distributed.new_group([0, 1, 2])")
    assert code and "Make the group, the model and the hook inside the function" in output, output


@pytest.mark.parametrize("backend", ["gloo", "roundel"])
def test_a_script_with_its_own_default_group_is_told_what_to_call(tmp_path, backend):
    code, output = lose_a_worker(tmp_path, f"torch.distributed.init_process_group('{backend}'); hvd.init()")
    assert code and "call hvd.init_process_group() in place of" in output, output


@pytest.mark.parametrize(
    "start",
    [
        "hvd.init(); hvd.DistributedOptimizer(optimizer)",
        "torch.distributed.init_process_group('gloo')",
        "hvd.init_process_group()",
    ],
)
def test_a_script_that_is_not_elastic_is_told_so_at_its_first_step(tmp_path, start):
    body = f"""
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 1.0)
        {start}
        optimizer.step()
    """
    code, output = run_script(tmp_path, body, 3, THREE_HOSTS)
    assert code == 0 and len(re.findall("trains outside hvd.elastic.run.*--max-restarts", output)) == 1, output
