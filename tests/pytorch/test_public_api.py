"""The names, signatures and habits that other people's code relies on. A change here breaks someone's script."""

import importlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import horovod
import horovod.torch as hvd
from horovod.common import exceptions, util
from ranks import SHM2, on_ranks, run_script

REFERENCE = Path(__file__).resolve().parents[2] / "docs" / "api.md"

SET = "process_set=global_process_set"
SCALES = "prescale_factor=1.0, postscale_factor=1.0"
QUERIES = (
    "rank size local_rank local_size cross_rank cross_size is_homogeneous is_initialized gloo_built gloo_enabled "
    "mpi_built mpi_enabled mpi_threads_supported nccl_built cuda_built rocm_built ddl_built ccl_built"
)
MPI_OPS = {
    f"{QUERIES} shutdown stop_timeline": "",
    "init": "comm=None, process_sets=None",
    "start_timeline": "file_path, mark_cycles=False",
    "ProcessSet": "ranks_or_comm",
    "add_process_set remove_process_set": "process_set",
    "allreduce": f"tensor, average=None, name=None, compression=none, op=None, {SCALES}, {SET}",
    "grouped_allreduce": f"tensors, average=None, name=None, compression=none, op=None, {SCALES}, {SET}",
    "allreduce_ allreduce_async allreduce_async_": f"tensor, average=None, name=None, op=None, {SCALES}, {SET}",
    "grouped_allreduce_ grouped_allreduce_async grouped_allreduce_async_": (
        f"tensors, average=None, name=None, op=None, {SCALES}, {SET}"
    ),
    "sparse_allreduce_async": f"tensor, name, op, {SET}",
    "allgather allgather_async": f"tensor, name=None, {SET}",
    "grouped_allgather grouped_allgather_async": f"tensors, name=None, {SET}",
    "broadcast broadcast_ broadcast_async broadcast_async_": f"tensor, root_rank, name=None, {SET}",
    "alltoall alltoall_async": f"tensor, splits=None, name=None, {SET}",
    "reducescatter": f"tensor, name=None, compression=none, op=Average, {SET}, {SCALES}",
    "reducescatter_async": f"tensor, name=None, op=Average, {SET}, {SCALES}",
    "grouped_reducescatter": f"tensors, name=None, compression=none, op=Average, {SET}, {SCALES}",
    "grouped_reducescatter_async": f"tensors, name=None, op=Average, {SET}, {SCALES}",
    "poll synchronize": "handle",
    "barrier": SET,
    "send send_async": f"tensor, dst, tag=0, {SET}",
    "recv recv_async": f"tensor, src=None, tag=0, {SET}",
    "gather scatter": f"tensor, root_rank, name=None, {SET}",
    "reduce": f"tensor, root_rank, name=None, op=Average, {SET}",
    "join": "device=-1",
    "Average Sum Adasum Min Max Product global_process_set HorovodInternalError": None,
}
FUNCTIONS = {
    "broadcast_parameters": f"params, root_rank, {SET}",
    "broadcast_optimizer_state": f"optimizer, root_rank, model=None, {SET}",
    "broadcast_object": f"obj, root_rank=0, name=None, {SET}",
    "allgather_object": f"obj, name=None, {SET}",
}
OPTIMIZER = {
    "DistributedOptimizer": (
        "optimizer, named_parameters=None, compression=none, backward_passes_per_step=1, op=Average, "
        f"gradient_predivide_factor=1.0, num_groups=0, groups=None, sparse_as_dense=False, {SET}, "
        "wait_in_backward=True, average_weights_every=None, shard_state=False"
    )
}
EVALUATION = {"UnpaddedSampler": f"dataset, {SET}", "average_metrics": f"metrics, weight=1, name=None, {SET}"}
STATES = {"PerRank": "value", "State": "bcast_object, get_rank", "ObjectState": "bcast_object, get_rank, kwargs"}
TORCH_STATE = {"TorchState": "model=None, optimizer=None, kwargs"}
SAMPLER = {"ElasticSampler": "dataset, shuffle=True, seed=0"}
# For each module: names, and their signature or None where it is not pinned here.
SURFACE = {
    "horovod.torch": MPI_OPS
    | FUNCTIONS
    | OPTIMIZER
    | EVALUATION
    | {"Compression SyncBatchNorm amp elastic": None, "init_process_group": ""},
    "horovod.torch.elastic": {"ElasticStream": "rows_from, batch_size"}
    | STATES
    | TORCH_STATE
    | SAMPLER
    | {"run": "func"},
    "horovod.torch.elastic.sampler": SAMPLER,
    "horovod.torch.elastic.state": {
        **TORCH_STATE,
        "StateHandler": "value",
        "ModelStateHandler": "model",
        "OptimizerStateHandler": "optimizer",
        "SamplerStateHandler": "sampler",
        "get_handler_registry": "",
        "set_handler_registry": "registry",
    },
    "horovod.common.elastic": STATES | {"run_fn": "func, reset"},
    "horovod.torch.amp": {
        "initialize scale_loss master_params state_dict load_state_dict convert_syncbn_model disable_casts": None,
        "half_function float_function promote_function": "fn",
        "register_half_function register_float_function register_promote_function": "module, name",
    },
    "horovod.torch.sync_batch_norm": {
        "SyncBatchNorm": "num_features, eps=1e-05, momentum=0.1, affine=True, track_running_stats=True"
    },
    "horovod.torch.mpi_ops": MPI_OPS,
    "horovod.torch.functions": FUNCTIONS,
    "horovod.torch.optimizer": OPTIMIZER,
    "horovod.torch.compression": {
        "BF16Compressor Compression Compressor FP16Compressor Int4 Int8 NoneCompressor PowerSGD": None
    },
    "horovod.common.exceptions": {
        "ArgumentError HorovodInternalError MismatchError TensorTypeError": None,
        "DeadlockError HostsUpdatedInterrupt StallError": None,
    },
    "horovod.common.process_sets": {"ProcessSet add_process_set global_process_set remove_process_set": None},
    "horovod.common.util": {
        "ccl_built ddl_built gloo_built mpi_built nccl_built": "verbose=False",
        "extension_available gpu_available": "ext_base_name, verbose=False",
        "env": "kwargs",
        "split_list": "l, n",
    },
}


def signature_of(function):
    words = {id(hvd.global_process_set): "global_process_set", id(hvd.Compression.none): "none"}
    words[id(hvd.Average)] = "Average"
    return ", ".join(
        name if each.default is each.empty else f"{name}={words.get(id(each.default), repr(each.default))}"
        for name, each in inspect.signature(function).parameters.items()
    )


@pytest.mark.parametrize("path", SURFACE)
def test_names_and_signatures(path):
    module = importlib.import_module(path)
    expected = {name: signature for names, signature in SURFACE[path].items() for name in names.split()}
    assert sorted(module.__all__) == sorted(expected)
    for name, signature in expected.items():
        value = getattr(module, name)
        assert signature is None or signature_of(value) == signature, name
        assert module is util or value is getattr(hvd, name, value), name


@pytest.mark.parametrize("path", SURFACE)
def test_the_reference_lists_every_name(path):
    documented = set(re.findall(r"`([\w.]+)", REFERENCE.read_text()))
    assert {path, *importlib.import_module(path).__all__} - documented == set()


def test_constants_and_error_types():
    ops = hvd.mpi_ops
    assert [ops.Average, ops.Sum, ops.Adasum, ops.Min, ops.Max, ops.Product] == list(range(6))
    assert horovod.__version__ == "0.29.0"
    assert issubclass(exceptions.HorovodInternalError, RuntimeError)
    assert issubclass(exceptions.MismatchError, RuntimeError)
    assert not issubclass(exceptions.MismatchError, exceptions.HorovodInternalError)
    assert {exceptions.ArgumentError, ValueError, RuntimeError, TypeError} <= set(exceptions.TensorTypeError.__mro__)


def test_the_path_by_which_old_horovod_is_recognised_does_not_import():
    with pytest.raises(ImportError):
        importlib.import_module("horovod.run.runner")


def test_util_does_not_import_torch_to_say_that_it_is_there():
    script = "import sys, horovod.common.util as u; print(u.extension_available('torch'), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True False\n"


def test_build_queries_are_truthful():
    for name in ["ccl_built", "ddl_built", "gloo_built", "mpi_built", "nccl_built"]:
        assert getattr(util, name)(verbose=True) == getattr(hvd, name)()
    assert util.gloo_built() and not util.mpi_built()
    assert bool(util.nccl_built()) == torch.distributed.is_nccl_available()
    assert util.gpu_available("torch") == torch.cuda.is_available()
    for name in ["mxnet", "common", "no.such", ""]:
        assert not util.extension_available(name) and not util.gpu_available(name)


def test_env_restores_variables_after_an_error(monkeypatch):
    monkeypatch.setenv("KEPT", "old")
    monkeypatch.setenv("CHANGED", "old")
    with pytest.raises(KeyError), util.env(KEPT=None, CHANGED="new", ADDED="new"):
        assert [os.environ[name] for name in ["KEPT", "CHANGED", "ADDED"]] == ["old", "new", "new"]
        raise KeyError
    assert os.environ["CHANGED"] == "old" and "ADDED" not in os.environ


@given(st.integers(0, 40), st.integers(1, 12))
def test_split_list_cuts_as_tensor_split_does(length, parts):
    expected = [part.tolist() for part in torch.arange(length).tensor_split(parts)]
    assert util.split_list(list(range(length)), parts) == expected


@on_ranks(SHM2)
def test_a_wrapped_optimizer_can_be_recognised():
    model = torch.nn.Linear(2, 1)
    plain = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer = hvd.DistributedOptimizer(plain, model.named_parameters())
    assert optimizer is plain and isinstance(optimizer, torch.optim.SGD)
    assert isinstance(optimizer, hvd.optimizer._DistributedOptimizer)
    assert "horovod" in str(type(optimizer)) and type(optimizer).__name__ == "SGD"

    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    assert [parameter.grad.tolist() for parameter in model.parameters()] == [[[0, 0]], [0]]

    model(torch.ones(2)).sum().backward()
    optimizer.synchronize()
    with pytest.warns(UserWarning, match=r"optimizer\.step\(\) called without optimizer\.skip_synchronize\(\)"):
        optimizer.step()


@on_ranks(SHM2)
def test_what_an_average_gives():
    mean = hvd.allreduce(torch.tensor([3, -3]) + hvd.rank())
    assert mean.dtype == torch.int64 and mean.tolist() == [3, -2]
    if hvd.rank() == 0:
        assert hvd.allreduce(torch.tensor(6.0)) == 3
    assert hvd.join() == 0


@on_ranks(SHM2)
def test_gradients_are_scaled_as_the_reference_says():
    def gradient(collective, **options):
        tensor = torch.ones(2, requires_grad=True)
        (collective(tensor, **options).sum() * (1 + 2 * hvd.rank())).backward()
        return tensor.grad.tolist()

    assert gradient(hvd.allreduce) == gradient(hvd.allgather) == [2, 2]
    assert gradient(hvd.allreduce, op=hvd.Sum) == [4, 4]
    assert gradient(hvd.broadcast, root_rank=1) == [2 * hvd.rank()] * 2
    assert gradient(hvd.alltoall) == gradient(hvd.reducescatter) == [1, 3]
    assert gradient(hvd.reducescatter, op=hvd.Sum) == [2, 6]


def test_before_init_and_after_shutdown(tmp_path):
    body = """
    def refuses():
        try:
            hvd.rank()
        except ValueError:
            return not hvd.is_initialized()

    assert refuses()
    hvd.init()
    for name in ["rank", "size", "local_rank", "local_size", "cross_rank", "cross_size"]:
        assert os.environ[f"HOROVOD_{name.upper()}"] == str(getattr(hvd, name)())
    worker = hvd.rank()
    hvd.barrier()
    hvd.shutdown()
    assert refuses()
    hvd.init(comm=[1, 0])
    print(worker, "became", hvd.rank(), "of", hvd.allgather_object(worker))
    """
    code, output = run_script(tmp_path, body)
    assert code == 0, output
    assert "0 became 1 of [1, 0]" in output and "1 became 0 of [1, 0]" in output
