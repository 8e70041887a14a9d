"""GPU jobs that fail, or whose output is checked. Each test starts a job of its own."""

import inspect
import re
from pathlib import Path

import pytest
from devices import NCCL2, ON_GPU, STAGED2, TWO_RANKS

from ranks import marked, run_script

PREAMBLE = f"""
sys.path[:0] = {[str(folder) for folder in Path(__file__).parents[:2]]}
from devices import keep_busy
from reference import fit, own_device
hvd.init()
device = own_device()
"""


def run_on(job, folder, body, *flags, ranks=2):
    script = PREAMBLE + inspect.cleandoc(body)
    return run_script(
        folder, script, ranks, flags, timeout=120, ROUNDEL_TRANSPORT=job.transport, TEST_DEVICE=job.device
    )


@pytest.mark.parametrize("job", marked(TWO_RANKS))
def test_only_a_staged_job_says_that_it_is_staged_and_only_once(tmp_path, job):
    body = """
        for _ in range(3):
            assert hvd.allreduce(torch.ones(1, device=device), op=hvd.Sum).item() == 2
    """
    code, output = run_on(job, tmp_path, body)
    assert code == 0, output
    assert output.count("through the CPU") == (job == STAGED2), output


@pytest.mark.parametrize("job", marked(TWO_RANKS))
def test_init_again_after_shutdown(tmp_path, job):
    body = """
        for _ in range(3):
            assert hvd.allreduce(torch.ones(1, device=device), op=hvd.Sum).item() == 2
            hvd.shutdown()
            hvd.init()
    """
    code, output = run_on(job, tmp_path, body)
    assert code == 0, output


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("job", "warm_up_steps", "is_sparse"),
    [(STAGED2, 3, False), (NCCL2, 0, False), (NCCL2, 3, True)],
    ids=["staged", "no warm-up", "sparse"],
)
def test_what_a_cuda_graph_cannot_capture_says_so(tmp_path, job, warm_up_steps, is_sparse):
    body = f"""
        model = torch.nn.Embedding(5, 4, sparse={is_sparse}, device=device)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
        rows, side = torch.arange(3, device=device), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            fit(model, optimizer, lambda _: rows, range({warm_up_steps}))
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=side):
            fit(model, optimizer, lambda _: rows, [0])
    """
    code, output = run_on(job, tmp_path, body)
    assert code != 0 and re.search(r"Error: .*CUDA graph", output), output
    assert "when stream is capturing" not in output, "CUDA refused an operation before Roundel did"


@pytest.mark.parametrize("job", marked([NCCL2]))
def test_gradients_that_ranks_begin_to_edit_differently_raise(tmp_path, job):
    body = """
        weight = torch.nn.Parameter(torch.zeros(3, device=device))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1.0))
        for step in range(12):
            optimizer.zero_grad()
            weight.sum().backward()
            weight.grad.mul_(2 + hvd.rank() * (step >= 6))
            optimizer.step()
            torch.cuda.synchronize()
    """
    code, output = run_on(job, tmp_path, body)
    assert code != 0 and "MismatchError" in output, output


@pytest.mark.parametrize("job", marked(TWO_RANKS))
def test_a_rank_that_is_killed_while_kernels_wait_for_it_is_named(tmp_path, job):
    body = """
        tensor = torch.ones(2**22, device=device)
        hvd.allreduce_(tensor).sum().item()
        keep_busy(device, 5000 * hvd.rank())
        hvd.allreduce_(tensor)
        if hvd.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        hvd.allreduce_(tensor).sum().item()
        print("went on alone")
    """
    code, output = run_on(job, tmp_path, body)
    assert code != 0 and re.search(r"[Rr]ank 1\b", output) and "went on alone\n" not in output, output


@pytest.mark.parametrize("job", marked(ON_GPU))
def test_a_gpu_that_never_finishes_is_named(tmp_path, job):
    body = """
        tensor = torch.ones(2**20, device=device)
        hvd.allreduce_(tensor).sum().item()
        keep_busy(device, 90_000 * hvd.rank())
        hvd.allreduce_(tensor).sum().item()
    """
    code, output = run_on(job, tmp_path, body, "--stall-check-shutdown-time-seconds", "8")
    assert code != 0, output
    assert any("GPU" in line and re.search(r"[Rr]ank 1\b", line) for line in output.splitlines()), output


@pytest.mark.parametrize("job", marked(TWO_RANKS))
def test_an_elastic_job_trains_each_sample_once_after_a_kill(tmp_path, job):
    body = """
        model = torch.nn.Linear(1, 1, bias=False).to(device)
        torch.nn.init.zeros_(model.weight)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1.0), op=hvd.Sum)
        sampler = hvd.elastic.ElasticSampler(range(120))
        is_killed = hvd.rank() == 0

        @hvd.elastic.run
        def train(state):
            for number, rows in enumerate(torch.utils.data.DataLoader(range(120), 2, sampler=sampler)):
                rows, dies = rows.float()[:, None].to(device), is_killed and number == 6
                optimizer.zero_grad()
                keep_busy(device, 2000 * dies)  # so that the other ranks' kernels are waiting when it dies
                model(rows).sum().backward()
                optimizer.step()
                if dies:
                    os.kill(os.getpid(), signal.SIGKILL)
                sampler.record_batch(number, 2)
                state.commit()

        train(hvd.elastic.TorchState(model, optimizer, sampler=sampler))
        print(f"{hvd.size()} ranks, weight {model.weight.item():.0f}")
    """
    hosts = "127.0.0.1:1,127.0.0.2:1,127.0.0.3:1"
    code, output = run_on(job, tmp_path, body, "--min-np", "2", "-H", hosts, ranks=3)
    assert code == 0 and output.count(f"2 ranks, weight {-sum(range(120))}") == 2, output
