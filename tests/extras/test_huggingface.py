"""Hugging Face's Trainer and accelerate shard under horovodrun, or say that they do not."""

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


def test_ranks_that_work_apart_are_told_unless_they_chose_to(tmp_path):
    script = """
        import accelerate

        def alone(why):
            assert accelerate.PartialState().num_processes == 1
            accelerate.PartialState._reset_state()
            print(why, file=sys.stderr, flush=True)

        os.environ["ROUNDEL_ACCELERATE"] = "0"
        alone("by choice")
        del os.environ["ROUNDEL_ACCELERATE"]
        hvd.init()
        if not os.fork():
            alone("in a child")
            os._exit(0)
        os.wait()
        hvd.shutdown()
        del os.environ["ROUNDEL_COORDINATOR"]  # This leaves the variables of torchrun.
        alone("under torchrun")
        alone("again")
    """
    code, output = run_script(tmp_path, script, **OFFLINE_CPU)
    assert code == 0, output
    lines = re.findall(r"\[1\]<stderr>:(?:Roundel: )?([^,\n]+)", output)
    assert lines == ["by choice", "rank 1 started this process", "in a child", ALONE, "under torchrun", "again"]


def test_a_script_with_a_distributed_optimizer_is_left_to_divide_the_work(tmp_path):
    script = """
        import accelerate

        hvd.init()
        hvd.DistributedOptimizer(torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1))
        for _ in range(2):
            assert accelerate.PartialState().num_processes == 1
            accelerate.PartialState._reset_state()
    """
    code, output = run_script(tmp_path, script, **OFFLINE_CPU)
    assert code == 0 and ALONE in output, output


def test_a_state_that_was_made_before_roundel_was_imported():
    script = "import accelerate; accelerate.Accelerator(); import horovod.torch"
    assert ALONE in run(sys.executable, "-c", script, RANK="0", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")


def test_a_loader_that_is_sharded_twice_and_a_timeout(tmp_path):
    script = """
        import datetime
        from accelerate import Accelerator, InitProcessGroupKwargs
        from torch.utils.data import DataLoader, DistributedSampler

        accelerator = Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout=datetime.timedelta(seconds=1))])
        accelerator.prepare(DataLoader(range(8), sampler=DistributedSampler(range(8))))
        time.sleep(300) if accelerator.process_index else accelerator.wait_for_everyone()
    """
    code, output = run_script(tmp_path, script, timeout=120, **OFFLINE_CPU)
    assert code == 1, output
    assert "DistributedSampler has sharded it already" in output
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
