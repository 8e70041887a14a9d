"""What surrounds NCCL's kernels: the choice of calls, errors, settings, and the order of launches."""

import itertools
import os
import random
import re
import threading
import time

import pytest
import torch
import torch.distributed as dist

import horovod.torch as hvd
import simgpu
from horovod._control.rpc.addresses import interface_addresses
from horovod._core.engine.operation import Operation
from horovod._core.runtime.process_sets import engine_of
from horovod._core.transport.call_log import CallLog
from horovod._core.transport.cuda import nccl, nccl_settings
from horovod._core.transport.cuda.backend import CudaBackend, reason_to_stage
from horovod._core.transport.cuda.launch_order import LaunchTurn
from horovod._core.transport.devices import DeviceContext
from horovod._core.transport.single_rank import SingleRank
from ranks import SHM3, Job, on_ranks, run_script

ON_NCCL = Job(2, "nccl", "always", device="cuda")


def own_gpu():
    torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def kernels_of(call):
    """Return the result of `call`, and for each kernel that it launched the names of the NCCL calls in it."""
    hvd.allreduce(torch.ones(1, device=own_gpu()))  # The first collective connects, with a kernel of its own.
    known, result = len(simgpu.nccl_launches()), call()
    kernels = itertools.groupby(simgpu.nccl_launches()[known:], lambda launch: launch.kernel)
    return result, [[launch.kind for launch in launches] for _, launches in kernels]


@pytest.mark.gpu(simulated=True)
@on_ranks(ON_NCCL)
def test_a_collective_is_one_kernel_of_nccls():
    rank = hvd.rank()
    mine = torch.arange(4.0, device=own_gpu()) + 10 * rank
    for call, expected, kernel in [
        (lambda: hvd.allreduce(mine), [5, 6, 7, 8], ["ncclAllReduce"]),
        (lambda: hvd.allgather(mine), [0, 1, 2, 3, 10, 11, 12, 13], ["ncclAllGather"]),
        (lambda: hvd.reducescatter(mine, op=hvd.Sum), [[10, 12], [14, 16]][rank], ["ncclReduceScatter"]),
        (lambda: hvd.reducescatter(mine[:3]), [[5, 6], [7]][rank], ["ncclReduce"] * 2),
    ]:
        result, kernels = kernels_of(call)
        assert (result.tolist(), kernels) == (expected, [kernel])


@pytest.mark.gpu(simulated=True)
@on_ranks(ON_NCCL)
def test_ranks_launch_the_same_kernels_though_one_ranks_tensor_is_transposed():
    large = [torch.full((600, 600), float(hvd.rank()), device=own_gpu()) for _ in range(3)]
    small = [torch.full((5,), float(hvd.rank()), device=own_gpu()) for _ in range(50)]
    tensors = [large[0].T if hvd.rank() else large[0], *large[1:], *small]
    _, kernels = kernels_of(lambda: hvd.grouped_allreduce_(tensors, op=hvd.Sum))
    assert all(each.eq(1).all() for each in tensors) and kernels == [["ncclAllReduce"] * 3, ["ncclAllReduce"]]


@pytest.mark.parametrize(("name", "is_retried"), [("ncclRemoteError", True), ("ncclInvalidUsage", False)])
@pytest.mark.parametrize("place", ["start", "wait"])
def test_only_an_error_that_a_reset_can_cure_is_retried(name, is_retried, place):
    def fail(*_):
        raise dist.DistBackendError(f"NCCL error in: ProcessGroupNCCL.cpp\n{name}: details")

    work = type("Work", (), {"wait": fail})()
    members = {"rank": lambda _: 0, "size": lambda _: 1, "allreduce": fail if place == "start" else lambda *_: work}
    with pytest.raises(RuntimeError, match=name) as raised:
        nccl.Nccl(type("Group", (), members)()).allreduce(torch.ones(1), torch.ones(1), hvd.Sum)
    assert type(raised.value) is (hvd.HorovodInternalError if is_retried else RuntimeError)


@pytest.mark.parametrize(
    ("gpus", "choice", "reason"),
    [
        (["a", "b", "c"], "auto", None),
        (["a", "b", "b"], "auto", "ranks 5, 6 share a GPU"),
        (["a", "b", "b"], "nccl", None),
        (["a", None, "c"], "auto", "PyTorch has no NCCL on rank 5"),
        (["a", "b", "c"], "gloo", "ROUNDEL_TRANSPORT is gloo"),
    ],
)
def test_the_reason_to_go_through_the_cpu(gpus, choice, reason):
    found = reason_to_stage(gpus, [4, 5, 6], choice)
    assert (found and found.split(".")[0]) == reason


def test_a_capture_before_any_warm_up_is_refused():
    context = DeviceContext(None, SingleRank(), lambda value: [value], "nccl", is_elastic=False)
    with pytest.raises(RuntimeError, match=r"CUDA graph.*warm-up"):
        CudaBackend(context, CallLog()).check_capture()


@pytest.fixture
def clean_variables(monkeypatch, tmp_path):
    kept = {name: value for name, value in os.environ.items() if "NCCL" not in name}
    monkeypatch.setattr(os, "environ", kept | {"NCCL_CONF_FILE": str(tmp_path / "nccl.conf")})
    return tmp_path / "nccl.conf"


def test_only_an_elastic_job_changes_how_pytorch_handles_errors(clean_variables):
    mode = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    with nccl_settings.error_handling(is_elastic=False):
        assert mode not in os.environ
    os.environ[mode] = "1"
    before = dict(os.environ)
    with nccl_settings.error_handling(is_elastic=True):
        assert os.environ[mode] == "0"
    assert os.environ == before


@pytest.mark.parametrize("choice", ["none", "variable", "file"])
def test_nccl_gets_the_interface_that_was_proved_unless_the_user_chose_one(clean_variables, monkeypatch, choice):
    interfaces = interface_addresses() | {"eth7": ["192.0.2.7"]}
    monkeypatch.setattr(nccl_settings, "interface_addresses", lambda: interfaces)
    if choice == "variable":
        os.environ["NCCL_SOCKET_IFNAME"] = "ib"
    clean_variables.write_text("NCCL_SOCKET_IFNAME=ib\n" if choice == "file" else "#NCCL_SOCKET_IFNAME=ib\n")
    nccl_settings.prepare("192.0.2.7", 0, 1, is_forced=False)
    assert os.environ.get("NCCL_SOCKET_IFNAME") == {"none": "=eth7", "variable": "ib", "file": None}[choice]


@pytest.mark.parametrize(
    ("version", "variable"), [((2, 30, 7), "NCCL_MULTI_RANK_GPU_ENABLE"), ((2, 28), "NCCL_HOSTID")]
)
def test_each_release_of_nccl_is_told_to_allow_a_shared_gpu(clean_variables, monkeypatch, version, variable):
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: version)
    nccl_settings.allow_shared_gpus("127.0.0.1", 0)
    assert os.environ[variable] and (os.environ.get("NCCL_SOCKET_IFNAME") == "lo") == (variable == "NCCL_HOSTID")


class Launching(Operation):
    kind = "launch"

    def __init__(self, label, launched):
        self._label, self._launched = label, launched

    def execute(self, communicator, details):
        turn = LaunchTurn(communicator.rank, communicator.allgather_object, lambda: None)
        turn.acquire()
        self._launched.append(self._label)
        time.sleep(random.random() / 1000)
        turn.release()


@on_ranks(SHM3)
def test_process_sets_launch_in_one_order_on_all_ranks():
    sets, launched = [hvd.add_process_set(ranks) for ranks in ([0, 1], [1, 2], [0, 2])], []

    def launch_all(each):
        for number in range(40):
            engine_of(each).run(Launching((each.process_set_id, number), launched))

    mine = [hvd.global_process_set, *(each for each in sets if each.included())]
    assert all(engine_of(each).communicator.devices.orders_launches for each in mine)
    threads = [threading.Thread(target=launch_all, args=(each,)) for each in mine]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    queues = hvd.allgather_object(launched)
    assert [len(queue) for queue in queues] == [120] * 3
    while any(queues):  # as a GPU that runs one kernel at a time would
        heads = {queue[0] for queue in queues if queue}
        ready = [head for head in heads if all(queue[0] == head for queue in queues if head in queue)]
        assert ready, f"the ranks would wait for each other at {heads}"
        queues = [[label for label in queue if label != ready[0]] for queue in queues]
    for each in sets:
        hvd.remove_process_set(each)


def test_an_error_that_comes_back_after_every_reset_ends_an_elastic_job(tmp_path):
    body = """
        hvd.init()

        @hvd.elastic.run
        def train(state):
            state.commit()
            hvd.barrier()
            raise hvd.HorovodInternalError("the same again")

        train(hvd.elastic.TorchState())
    """
    code, output = run_script(tmp_path, body, flags=["--min-np", "2", "-H", "localhost:2"])
    assert code and re.search("failed 5 times in a row.*the same again", output), output
