"""Whose state a job goes on from, and what a worker may do before it has been given that state."""

import inspect

import pytest
from elastic_job import HOSTS, elastic_flags

from ranks import run_script

PRELUDE = """
hvd.init()
worker = int(os.environ["ROUNDEL_ELASTIC_WORKER"])

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def list_hosts(*numbers):
    with open(f"hosts{worker}", "w") as hosts:
        hosts.writelines(f"127.0.0.{number}:1\\n" for number in numbers)
    os.replace(hosts.name, "hosts")
"""


def run_job(folder, body, ranks=2, is_replacing=False, expected_code=0):
    flags = elastic_flags(folder, HOSTS[:ranks], least=1)
    flags += [] if is_replacing else ["--blacklist-cooldown-range", "600", "600"]
    code, output = run_script(folder, f"{PRELUDE}\n{inspect.cleandoc(body)}", ranks, flags)
    assert code == expected_code, output
    return output


@pytest.mark.parametrize("victim", [0, 1])
def test_a_loss_before_the_first_sync(tmp_path, victim):
    body = f"""
    state = hvd.elastic.TorchState(epoch=0)
    if hvd.rank() == 0:
        state.epoch = 7  # as from a checkpoint
    open(f"ready{{worker}}", "w").close()
    if worker == {victim}:
        while not os.path.exists("ready{1 - victim}"):  # a loss inside init() would make the other one rank 0
            time.sleep(0.01)
        die()
    hvd.elastic.run(lambda state: print("training from epoch", state.epoch))(state)
    """
    output = run_job(tmp_path, body, expected_code=0 if victim else 1)
    assert "training from epoch 0" not in output and ("training from epoch 7" in output) == (victim == 1)
    assert ("Rank 0 was lost before it had shared its state" in output) == (victim == 0)
    assert ("going back to the last commit" in output) == (victim == 1)


@pytest.mark.parametrize(
    ("event", "root"), [("die()", 1), ("list_hosts(1, 2)", 1), ("list_hosts(1)", 0)], ids=["loss", "change", "handover"]
)
def test_commits_beside_a_joined_rank_zero_are_kept(tmp_path, event, root):
    body = f"""
    @hvd.elastic.run
    def train(state):
        while hvd.size() == 3:
            if worker == 0:
                hvd.join()
            state.step += 1
            state.commit()
            if (worker, state.step) == (2, 3):
                {event}
            time.sleep(0.02)
        while hvd.size() > {root} + 1:
            state.commit()  # where the worker that has handed the state over leaves
        print(f"worker {{worker}} is rank {{hvd.rank()}}, has the commits: {{state.step >= 3}}")

    train(hvd.elastic.TorchState(step=0))
    """
    output = run_job(tmp_path, body, ranks=3)
    assert f"worker {root} is rank 0, has the commits: True" in output and "commits: False" not in output


def test_rank_zero_keeps_its_place_once_it_commits_again(tmp_path):
    body = """
    @hvd.elastic.run
    def train(state):
        if hvd.size() == 3:
            if worker:
                state.commit()
            hvd.join()
            state.commit()
            die() if worker == 2 else hvd.barrier()
        print(f"worker {worker} is rank {hvd.rank()}")

    train(hvd.elastic.TorchState())
    """
    assert "worker 0 is rank 0" in run_job(tmp_path, body, ranks=3)


def test_a_newcomer_sets_itself_up_alone(tmp_path):
    body = """
    torch.manual_seed(worker)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), hvd.SyncBatchNorm(2))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model.named_parameters())

    def broadcast():
        hvd.broadcast_parameters(model.state_dict(), 0)
        hvd.broadcast_optimizer_state(optimizer, 0)

    broadcast()
    model(torch.randn(1, 2)).sum().backward()
    optimizer.step()

    @hvd.elastic.run
    def train(state):
        hvd.barrier()
        if worker == 1:
            die()
        while hvd.size() == 1 or max(hvd.allgather_object(worker)) == 1:
            state.commit()
            time.sleep(0.02)
        first, second = hvd.allgather(model[0].weight.detach()[None])
        print("has the same weights:", first.equal(second))

    state = hvd.elastic.TorchState(model, optimizer)
    state.register_reset_callbacks([broadcast])
    train(state)
    """
    assert run_job(tmp_path, body, is_replacing=True).count("has the same weights: True") == 2


def test_the_variables_follow_a_reset(tmp_path):
    body = """
    @hvd.elastic.run
    def train(state):
        die() if worker == 0 else hvd.barrier()
        print("variables", *(os.environ[name] for name in ("HOROVOD_RANK", "RANK", "HOROVOD_SIZE", "WORLD_SIZE")))

    train(hvd.elastic.TorchState())
    """
    assert "variables 0 0 1 1" in run_job(tmp_path, body)
