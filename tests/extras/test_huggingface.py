"""Hugging Face's Trainer and accelerate shard under horovodrun, or refuse to train."""

import json
import os
import re
import subprocess
import sys

import pytest
from sealed import EXAMPLES

import warm_python
from ranks import HOROVODRUN, run_script

trainee = pytest.importorskip("huggingface_trainee")

OFFLINE_CPU = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
WAYS = ["accelerator", "trainer", "use_cpu", "resumed"]
ALONE = "accelerate runs as a single process in a job of 2 ranks"


def run(*command, **variables):
    variables = os.environ | OFFLINE_CPU | variables
    done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folder of a two-rank job, its ranks' results, and those of one process.

    The ranks start in full, since only the installed roundel.pth brings Roundel into them.
    """
    folder = tmp_path_factory.mktemp("ranks")
    assert "Roundel:" not in run(*HOROVODRUN, "-np", "2", sys.executable, trainee.__file__, folder)
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "true")
        return folder, ranks, trainee.train_every_way(tmp_path_factory.mktemp("alone"))


@pytest.mark.parametrize("way", WAYS)
def test_two_ranks_train_and_evaluate_as_one_process(runs, way):
    _, ranks, alone = runs
    assert sorted(ranks[0][way]["seen"] + ranks[1][way]["seen"]) == sorted(alone[way]["seen"])
    for rank in ranks:
        assert rank[way]["backend"] == "roundel"
        assert len(rank[way]["seen"]) == len(alone[way]["seen"]) / 2 > 0
        for measure in alone[way].keys() - {"seen", "backend"}:
            assert rank[way][measure] == pytest.approx(alone[way][measure], abs=1e-5), measure


@pytest.mark.parametrize("way", WAYS)
def test_only_rank_0_saves(runs, way):
    assert [path.parent.name for path in (runs[0] / way).glob("saved by */*.safetensors")] == ["saved by 0"]


def test_scripts_that_set_up_their_job(tmp_path):
    script = """
        import accelerate
        import torch.distributed as dist

        def check(expected, **arguments):
            state = accelerate.PartialState(**arguments)
            assert dist.get_backend() == state.backend == expected
            assert state.local_process_index == state.process_index and state.device == torch.device("cpu")
            assert accelerate.utils.gather(torch.tensor([state.process_index])).tolist() == [0, 1]
            state.destroy_process_group()
            state._reset_state()

        def start(backend):
            store = dist.FileStore(backend, 2)
            dist.init_process_group(backend, store=store, rank=int(os.environ["RANK"]), world_size=2)

        check("gloo", backend="gloo")
        for backend in ("gloo", "roundel"):
            start(backend)
            check(backend)
        check("roundel", backend="roundel")
        hvd.init_process_group()
        check("roundel", cpu=True)
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):  # as under mpirun
            del os.environ[name]
        hvd.init()
        check("roundel")
    """
    code, output = run_script(tmp_path, script, **OFFLINE_CPU)
    assert code == 0, output
    assert "Roundel:" not in output


def test_ranks_may_train_apart_only_if_they_chose_to(tmp_path):
    script = """
        import accelerate
        import pytest

        def train_alone():
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
            accelerator = accelerate.Accelerator()
            assert accelerator.num_processes == 1
            accelerator.prepare(torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1))

        os.environ["ROUNDEL_ACCELERATE"] = "0"
        train_alone()
        del os.environ["ROUNDEL_ACCELERATE"]
        hvd.init()
        if not os.fork():
            train_alone()
            os._exit(0)
        assert os.wait()[1] == 0
        hvd.shutdown()
        del os.environ["ROUNDEL_COORDINATOR"]  # This leaves the variables of torchrun.
        with pytest.raises(ValueError, match="single process in a job of 2 ranks.*init_process_group"):
            train_alone()
    """
    code, output = run_script(tmp_path, script, **OFFLINE_CPU)
    assert code == 0 and "rank 1 started this process" in output, output


def test_accelerate_and_a_distributed_optimizer_never_both_divide_the_work(tmp_path):
    script = """
        import accelerate
        import pytest

        def sgd():
            return torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1)

        hvd.init()
        accelerate.Accelerator()
        with pytest.raises(ValueError, match="before the first Accelerator"):
            hvd.DistributedOptimizer(sgd())
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)

        optimizer = hvd.DistributedOptimizer(sgd())
        for cpu in (False, True):
            accelerator = accelerate.Accelerator(cpu=cpu)
            loader, _ = accelerator.prepare(torch.utils.data.DataLoader(range(hvd.rank(), 16, 2), 4), optimizer)
            assert sorted(hvd.allgather(torch.cat(list(loader))).tolist()) == list(range(16))
            with pytest.raises(ValueError, match="wrap this optimizer too"):
                accelerator.prepare(sgd())
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    """
    code, output = run_script(tmp_path, script, **OFFLINE_CPU)
    assert code == 0 and "Roundel:" not in output, output


def test_a_state_that_was_made_before_roundel_was_imported():
    script = f"""if True:
        import accelerate, pytest, torch
        accelerator = accelerate.Accelerator()
        import horovod.torch
        with pytest.raises(ValueError, match="{ALONE}") as refusal:
            accelerator.prepare(torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1))
        print(refusal.value)
    """
    assert ALONE in run(sys.executable, "-c", script, RANK="0", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")


def test_a_loader_that_is_sharded_twice_and_a_timeout(tmp_path):
    script = """
        import datetime
        import pytest
        from accelerate import Accelerator, InitProcessGroupKwargs
        from torch.utils.data import DataLoader, DistributedSampler

        accelerator = Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout=datetime.timedelta(seconds=1))])
        with pytest.raises(ValueError, match="DistributedSampler has sharded it already"):
            accelerator.prepare(DataLoader(range(8), sampler=DistributedSampler(range(8))))
        time.sleep(300) if accelerator.process_index else accelerator.wait_for_everyone()
    """
    code, output = run_script(tmp_path, script, timeout=120, **OFFLINE_CPU)
    assert code == 1, output
    assert "StallError" in output


def test_the_example_with_a_local_model(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = "the quick brown fox jumps over a lazy dog"
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words.split())}, unk_token="the"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "model")
    trainee.tiny_model().save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text(f"{words}\n" * 80)
    paths = [part for name in ("model", "text", "output") for part in (f"--{name}", tmp_path / name)]
    example = [*warm_python.command(), EXAMPLES / "huggingface_lm.py", *paths, "--length", "8", "--lr", "0.02"]
    output = run(*HOROVODRUN, "-np", "2", *example)
    ((before, after),) = re.findall(r"perplexity on 2 ranks: ([\d.]+) before, ([\d.]+) after", output)
    assert float(after) < float(before) / 2
    assert (tmp_path / "output" / "model.safetensors").is_file()


def test_switched_off_a_worker_imports_no_framework_module_of_ours():
    script = "import horovod._startup, accelerate, sys; print('horovod.torch' in sys.modules)"
    assert run(sys.executable, "-c", script, ROUNDEL_ACCELERATE="0").split()[-1] == "False"
