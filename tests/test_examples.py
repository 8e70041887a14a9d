"""Each example, run small as a user would run it. test_packaging.py runs digits.py."""

import gzip
import importlib.util
import json
import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import simgpu
import warm_python
from ranks import HOROVODRUN, load

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
TWO_HOSTS = "127.0.0.1:1,127.0.0.2:1"
mnist = load(EXAMPLES / "mnist.py")
SMALL_RESNET = ["--model", "resnet18", "--width", 4, "--image-size", 32, "--batch-size", 8]
SMALL_RESNET50 = ["--width", 2, "--image-size", 32, "--batch-size", 8]
FEW_BATCHES = ["--num-warmup-batches", 1, "--num-batches-per-iter", 2]
# Under "auto", ranks that share a GPU are staged through the CPU.
ON_GPU = [pytest.param(transport, marks=pytest.mark.gpu) for transport in ("nccl", "auto")]


def run_example(name, *arguments, flags=(), **variables):
    """Without variables of its own, the job sees no GPU."""
    done = subprocess.run(
        [*HOROVODRUN, "-np", "2", *flags, *warm_python.command(), EXAMPLES / name, *map(str, arguments)],
        env=os.environ | {"OMP_NUM_THREADS": "1"} | (variables or {"CUDA_VISIBLE_DEVICES": ""}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def idx(tensor):
    return struct.pack(f">HBB{tensor.ndim}I", 0, 8, tensor.ndim, *tensor.shape) + bytes(tensor.flatten().tolist())


def accuracies(output):
    return {int(epoch): float(value) for epoch, value in re.findall(r"epoch (\d+): test accuracy ([\d.]+)%", output)}


@pytest.fixture
def stripes(tmp_path):
    """Noisy images whose label says which rows are bright. The images are gzipped, and the labels are not."""
    generator = torch.Generator().manual_seed(0)
    for prefix, count in [("train", 160), ("t10k", 51)]:
        labels = torch.arange(count) % 10
        bright = (torch.arange(28) // 3 == labels[:, None])[:, :, None]
        images = torch.randint(64, (count, 28, 28), generator=generator) + 190 * bright
        (tmp_path / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images)))
        (tmp_path / f"{prefix}-labels-idx1-ubyte").write_bytes(idx(labels))
    return tmp_path


@pytest.mark.parametrize("flags", [[], ["--amp", "--fp16-allreduce"]], ids=["float32", "float16"])
def test_synthetic_benchmark_trains_and_prints_a_rate(flags):
    counts = "--num-warmup-batches 1 --num-batches-per-iter 3 --num-iters 2"
    output = run_example("synthetic_benchmark.py", *SMALL_RESNET, *counts.split(), *flags)
    ((first, last),) = re.findall(r"2 ranks on cpu, loss ([\d.]+) -> ([\d.]+)", output)
    (rate,) = re.findall(r"([\d.]+) images per second", output)
    assert float(last) < float(first)
    assert float(rate) > 0
    assert re.findall(r"iteration (\d) of 2 took", output) == ["1", "2"]


@pytest.mark.parametrize("transport", ON_GPU)
@pytest.mark.parametrize("flags", [[], ["--fp16-allreduce"]], ids=["float32", "float16"])
def test_synthetic_benchmark_trains_on_the_gpu(transport, flags):
    sizes = [*SMALL_RESNET50, *FEW_BATCHES] if simgpu.is_active() else []
    arguments = ["--amp", "--num-iters", 2, *sizes, *flags]
    output = run_example("synthetic_benchmark.py", *arguments, ROUNDEL_TRANSPORT=transport)
    ((first, last),) = re.findall(r"resnet50, 2 ranks on cuda, loss ([\d.]+) -> ([\d.]+)", output)
    assert float(last) < float(first)
    assert ("through the CPU" in output) == (transport == "auto" and torch.cuda.device_count() == 1)


@pytest.mark.parametrize("transport", [*ON_GPU, pytest.param("gloo", marks=pytest.mark.slow)])
@pytest.mark.parametrize("library", ["lightning", "torch", "jax"], ids=["lightning", "keras-torch", "keras-jax"])
def test_lightning_and_keras_learn_the_digits(transport, library):
    framework = "lightning" if library == "lightning" else "keras"
    for package in (framework, library, "sklearn"):
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
    if library == "jax" and transport != "gloo" and not importlib.util.find_spec("jax_plugins"):
        pytest.skip("needs a CUDA build of JAX")
    output = run_example(f"{framework}_digits.py", "--epochs", 4, ROUNDEL_TRANSPORT=transport, KERAS_BACKEND=library)
    assert float(re.findall(r"accuracy:? ([\d.]+)", output)[-1]) > 0.7


def test_the_gpu_benchmark_runs_on_the_cpu():
    output = run_example("../benchmarks/gpu_overhead.py", "--device", "cpu", "--turns", 1, "--steps", 1)
    assert re.findall(r"(\w+): .*DDP's step / Roundel's [\d.]+", output) == ["resnet50", "transformer", "deep"]


@pytest.mark.slow
def test_the_gpu_benchmark_says_that_it_needs_a_gpu():
    command = [sys.executable, EXAMPLES.parent / "benchmarks" / "gpu_overhead.py"]
    done = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert done.returncode == 2 and "no CUDA GPU" in done.stderr


@pytest.mark.parametrize(("name", "parameters"), [("resnet18", 11_689_512), ("resnet50", 25_557_032)])
def test_resnets_have_their_usual_size(name, parameters):
    model = load(EXAMPLES / "synthetic_benchmark.py").build_model(name)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    assert model.eval()(torch.zeros(1, 3, 32, 32)).shape == (1, 1000)


def test_mnist_resumes_to_the_same_bits(stripes):
    def train(checkpoint, epochs):
        flags = ["--amp", "--fp16-allreduce", "--batch-size", 8, "--epochs", epochs]
        output = run_example("mnist.py", "--data", stripes, "--checkpoint", stripes / checkpoint, *flags)
        return accuracies(output), torch.load(stripes / checkpoint, weights_only=True)

    scores, straight = train("straight.pt", 2)
    train("new folder/resumed.pt", 1)
    resumed_scores, resumed = train("new folder/resumed.pt", 2)
    assert scores[2] >= 90
    assert resumed_scores == {2: scores[2]}
    torch.testing.assert_close(resumed["model"], straight["model"], rtol=0, atol=0)
    assert resumed["scaler"] == straight["scaler"] != {}
    assert resumed["schedule"] == straight["schedule"]


@pytest.mark.slow
@pytest.mark.skipif(not mnist.FASHION_MNIST.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_one_epoch_of_fashion_mnist():
    assert accuracies(run_example("mnist.py", "--epochs", 1))[1] >= 83


def test_missing_data_names_the_package(tmp_path):
    with pytest.raises(FileNotFoundError, match="dataset-fashion-mnist"):
        mnist.load_data(tmp_path)


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", idx(torch.arange(160))[:-1]], ids=len)
def test_damaged_data_names_the_file(stripes, content):
    (stripes / "train-labels-idx1-ubyte").write_bytes(content)
    with pytest.raises(ValueError, match="train-labels-idx1-ubyte is not a whole"):
        mnist.load_data(stripes)


def test_uneven_data_ends_with_one_model():
    found = dict(re.findall(r"had (\d+) batches, and found (\[.*\])", run_example("uneven_data.py", "--epochs", 3)))
    assert found.keys() == {"10", "20"}
    assert found["10"] == found["20"]
    assert json.loads(found["10"]) == pytest.approx([2, -3, 0.5], abs=0.01)


def test_gan_learns_the_circle():
    before, after = re.findall(r"circle ([\d.]+), (\d+) of 12 sectors", run_example("gan.py"))
    assert float(after[0]) < float(before[0]) / 4
    assert int(after[1]) >= 10


def test_elastic_goes_on_without_rank_zero():
    output = run_example("elastic.py", "--epochs", 3, "--kill-at-step", 30, flags=["--min-np", "1", "-H", TWO_HOSTS])
    epochs = re.findall(r"epoch (\d): (\d+) samples, now at size (\d), error ([\d.]+)", output)
    epochs.sort()  # two hosts print them
    assert [each[:3] for each in epochs] == [("0", "640", "2"), ("1", "640", "1"), ("2", "640", "1")]
    assert float(epochs[-1][3]) < 0.01


def test_stream(tmp_path):
    points = torch.randn(1601, generator=torch.Generator().manual_seed(0)).tolist()
    (rows := tmp_path / "rows.txt").write_text("".join(f"{x} {3 * x + 1}\n" for x in points))
    output = run_example("stream.py", rows, flags=["--checkpoint-dir", tmp_path / "saved"])
    assert "1601 rows: y = 3.00 x + 1.00" in output


def test_the_ddp_example_learns():
    (accuracy,) = re.findall(r"held-out accuracy: ([\d.]+)%", run_example("ddp_digits.py", "--epochs", 3))
    assert float(accuracy) > 85
