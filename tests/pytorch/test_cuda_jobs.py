"""GPU jobs that fail, or whose output is checked. Each test starts a job of its own."""

import re

import pytest
from devices import NCCL2, STAGED2, THREE_RANKS, TWO_RANKS, run_on

from ranks import marked, run_script


@pytest.mark.parametrize("job", marked(TWO_RANKS))
def test_only_a_staged_job_says_that_it_is_staged_and_only_once(tmp_path, job):
    body = """
        for _ in range(3):
            assert hvd.allreduce(torch.ones(1, device=device), op=hvd.Sum).item() == 2
    """
    code, output = run_on(job, tmp_path, body)
    assert code == 0, output
    assert output.count("through the CPU") == (job == STAGED2), output
    assert ("ranks 0, 1 share a GPU" in output) == (job.transport == "auto"), output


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
        torch.manual_seed(0)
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


@pytest.mark.gpu
def test_connecting_does_not_trip_pytorchs_check_for_nan(tmp_path):
    body = """
        # NCCL connects on another thread, whose current stream is the default one, as this thread's is.
        freed = [torch.full((128,), torch.nan, device=device) for _ in range(20)]
        tensor = torch.ones(1, device=device)
        del freed
        print("the sum is", hvd.allreduce_(tensor, op=hvd.Sum).item())
    """
    code, output = run_on(NCCL2, tmp_path, body, TORCH_NCCL_NAN_CHECK="1")
    assert code == 0 and output.count("the sum is 2.0") == 2, output


@pytest.mark.gpu(count=2)
def test_another_ranks_tensors_land_on_this_ranks_gpu(tmp_path):
    """The second run resumes from the checkpoint that the first one wrote, and each rank has the other's GPU then."""
    body = """
        import types

        hvd.init()
        torch.cuda.set_device(device := torch.device("cuda", hvd.rank() ^ int(os.environ["IS_SWAPPED"])))
        mine = torch.full((2,), float(hvd.rank()), device=device)

        def check(tensor, value):
            assert tensor.device == device and tensor.tolist() == [value] * 2, tensor

        for root in range(2):
            received = hvd.broadcast_object({"on the GPU": [mine], "on the CPU": mine.cpu()}, root)
            check(received["on the GPU"][0], root)
            assert received["on the CPU"].is_cpu
        for rank, tensor in enumerate(hvd.allgather_object(mine)):
            check(tensor, rank)

        @hvd.elastic.run
        def train(state):
            for tensor in (state.plain, state.nested["best"][0], state.own.tensor):
                check(tensor, state.runs)
                tensor += 1
            if state.runs:  # The script's initial values do not show where these belong.
                for tensor in (state.later[0], *state.grown, state.average.tensor):
                    check(tensor, 7)
                check(state.kept, 7 + hvd.rank())
                assert state.later[1].is_cpu
            seven = torch.full((2,), 7.0, device=device)
            state.later, state.kept, state.average.tensor = (seven, seven.cpu()), seven + hvd.rank(), seven
            state.grown.append(seven)
            state.runs += 1
            state.commit()
            print(f"run {state.runs}")

        class Average:
            tensor = None

            def state_dict(self):
                return {"tensor": self.tensor}

            def load_state_dict(self, saved):
                self.tensor = saved["tensor"]

        own = types.SimpleNamespace(tensor=mine.clone())
        unset = dict(later=None, grown=[], kept=hvd.elastic.PerRank(None), average=Average())
        train(hvd.elastic.TorchState(plain=mine.clone(), nested={"best": [mine.clone()]}, own=own, runs=0, **unset))
        used = [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]
        assert used == [device.index], used
    """
    flags = "--checkpoint-dir", "saved", "--checkpoint-every", "0"
    for run in range(2):
        code, output = run_script(tmp_path, body, flags=flags, IS_SWAPPED=str(run))
        assert code == 0 and output.count(f"run {run + 1}") == 2, output


@pytest.mark.parametrize("job", marked(TWO_RANKS))
def test_a_rank_that_is_killed_while_kernels_wait_for_it_is_named(tmp_path, job):
    body = """
        tensor = torch.ones(2**22, device=device)
        hvd.allreduce_(tensor).sum().item()
        keep_busy(5000 * hvd.rank())
        hvd.allreduce_(tensor)
        if hvd.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        hvd.allreduce_(tensor).sum().item()
        print("went on alone")
    """
    code, output = run_on(job, tmp_path, body)
    assert code != 0 and re.search(r"[Rr]ank 1\b", output) and "went on alone\n" not in output, output


@pytest.mark.parametrize("job", marked(TWO_RANKS))
def test_a_gpu_that_never_finishes_is_named(tmp_path, job):
    body = """
        tensor = torch.ones(2**20, device=device)
        hvd.allreduce_(tensor).sum().item()
        keep_busy(90_000 * hvd.rank())
        hvd.allreduce_(tensor, name="second").sum().item()
    """
    code, output = run_on(job, tmp_path, body, "--stall-check-shutdown-time-seconds", "3")
    assert code != 0, output
    assert any("GPU" in line and re.search(r"[Rr]ank 1\b", line) for line in output.splitlines()), output
    if job == NCCL2:
        assert re.search(r"rank 0 has waited \d+ s for rank 1 in the GPU's part of allreduce 'second'", output), output
        assert re.search(r"rank 1 .* its own GPU's kernels, queued before allreduce 'second'", output), output


@pytest.mark.parametrize("job", marked(THREE_RANKS))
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
                keep_busy(2000 * dies)  # so that the other ranks' kernels are waiting when it dies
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
    code, output = run_on(job, tmp_path, body, "--min-np", "2", "-H", hosts)
    assert code == 0 and output.count(f"2 ranks, weight {-sum(range(120))}") == 2, output


@pytest.mark.gpu(simulated=True)
def test_a_commit_keeps_nothing_from_kernels_that_were_aborted(tmp_path):
    body = """
        attempts = []

        @hvd.elastic.run
        def train(state):
            attempts.append(state.weight)
            tensor = hvd.allreduce(torch.ones(1, device=device))
            if len(attempts) == 1:
                state.weight = "half a sum"
                if hvd.rank() == 1:
                    keep_busy(4000)
                    simgpu.fail_communicator(simgpu.nccl_launches()[-1].communicator)
                hvd.allreduce_(tensor)
            state.commit()

        train(hvd.elastic.TorchState(weight="whole"))
        print("attempts:", attempts)
    """
    code, output = run_on(NCCL2, tmp_path, body, "--min-np", "2", "-H", "localhost:2")
    assert code == 0 and output.count("attempts: ['whole', 'whole']") == 2 and "NCCL" in output, output
