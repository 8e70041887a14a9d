"""What surrounds NCCL's kernels, without a GPU. The calls run on a real Gloo group, and streams are simulated."""

import os
import random
import re
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import horovod.torch as hvd
from horovod._control.rpc.addresses import interface_addresses
from horovod._core.engine.operation import Operation
from horovod._core.runtime.process_sets import engine_of
from horovod._core.transport.cuda import nccl, nccl_settings
from horovod._core.transport.cuda.backend import CudaBackend, reason_to_stage
from horovod._core.transport.cuda.launch_order import LaunchTurn
from horovod._core.transport.devices import DeviceContext
from horovod._core.transport.fusion import Fuser
from horovod._core.transport.gloo import Gloo
from horovod._core.transport.single_rank import SingleRank
from ranks import SHM2, SHM3, on_ranks, run_script


class Spy:
    """Passes calls on to a process group, and notes their names."""

    def __init__(self, group):
        self._group, self.calls = group, []

    def __getattr__(self, name):
        self.calls.append(name)
        return getattr(self._group, name)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="Gloo cannot average before PyTorch 2.9")
@on_ranks(SHM2)
def test_the_calls_for_nccl_give_the_right_results_on_a_gloo_group():
    gloo = Gloo(engine_of(hvd.global_process_set).communicator._rendezvous.among([0, 1], "as nccl"))
    transport, me = nccl.Nccl(group := Spy(gloo._group)), hvd.rank()
    group.calls.clear()
    mine = torch.arange(4.0) + 10 * me
    mean, gathered, half, uneven = torch.empty(4), torch.empty(8), torch.empty(2), torch.empty(3 - 2 * me)
    transport.allreduce(mine, mean, hvd.Sum, 2)
    transport.allgather(mine, gathered, [4, 4])
    transport.reducescatter(mine, half, [2, 2], hvd.Sum)
    transport.reducescatter(mine, uneven, [3, 1], hvd.Sum, 4)
    assert mean.tolist() == [5, 6, 7, 8] and gathered.tolist() == [0, 1, 2, 3, 10, 11, 12, 13]
    assert half.tolist() == [[10, 12], [14, 16]][me] and uneven.tolist() == [[2.5, 3, 3.5], [4]][me]
    assert group.calls == ["allreduce", "_allgather_base", "_reduce_scatter_base", "reduce_scatter"]

    # One rank's large tensor is transposed, and the ranks must still make the same calls.
    group.calls.clear()
    large = [torch.full((600, 600), float(me)) for _ in range(3)]
    tensors = [large[0].T if me else large[0], *large[1:], *(torch.full((5,), float(me)) for _ in range(50))]
    Fuser().move_all(
        transport,
        lambda source, target: transport.allreduce(source, target, hvd.Sum),
        tensors,
        tensors,
        lambda flats: transport.allreduce_each(flats, hvd.Sum),
    )
    assert all(each.eq(1).all() for each in tensors) and group.calls == ["allreduce_coalesced", "allreduce"]
    hvd.barrier()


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
    with pytest.raises(RuntimeError, match=r"CUDA graph.*warm-up"):
        CudaBackend(DeviceContext(None, SingleRank(), lambda value: [value], "nccl", is_elastic=False)).check_capture()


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


SIMULATED_JOB = f"""
    sys.path.append({str(Path(__file__).parents[2])!r})
    from horovod._core.transport.cuda import streams
    from horovod._core.engine.operation import Operation
    from horovod._core.runtime.process_sets import engine_of
    from horovod._core.transport.cuda import backend, driver, nccl
    from horovod._core.transport import register_device
    from simulated_cuda import CPU, Cuda

    cuda = streams.cuda = backend.cuda = Cuda()
    register_device("cpu", backend.CudaBackend)  # The simulated streams are on the CPU.
    driver.gpu_identity = lambda _: os.environ.get("GPU") or str(hvd.rank())
    driver.allow_queries_during_capture = lambda: True
    backend.dist.is_nccl_available = lambda: True

    class Kernels:
        has_failed = lambda _: False
        close = lambda *_: None

        def abort(self):
            Cuda.running = frozenset()

    nccl.connect = lambda *_: Kernels()

    class OnGpu(Operation):
        kind, name = "allreduce", "gradients"

        def execute(self, communicator, details):
            communicator.devices.transport(CPU)
            cuda.current.launch("allreduce")

    def allreduce():
        operation = OnGpu()
        operation.order = streams.StreamOrder.after_current([CPU])
        engine_of(hvd.global_process_set).run(operation)

    hvd.init()
"""


def test_a_job_that_goes_through_the_cpu_says_so_once(tmp_path):
    code, output = run_script(tmp_path, SIMULATED_JOB + "    allreduce()\n" * 3, GPU="the only one")
    assert code == 0 and len(re.findall("through the CPU.*ranks 0, 1 share a GPU", output)) == 1, output


def test_a_gpu_that_never_finishes_is_named_with_its_operation(tmp_path):
    body = """
    Cuda.running = {"allreduce", "endless"}
    if hvd.rank() == 1:
        cuda.current.launch("endless")
    allreduce()
    time.sleep(200)
    """
    code, output = run_script(tmp_path, SIMULATED_JOB + body, flags=["--stall-check-shutdown-time-seconds", "3"])
    assert code and re.search(r"rank 0 has waited \d+ s for rank 1 in the GPU's part of allreduce 'gradients'", output)
    assert re.search(r"rank 1 .* its own GPU's kernels, queued before allreduce 'gradients'", output), output


ELASTIC = ["--min-np", "2", "-H", "localhost:2"]


def test_a_commit_keeps_nothing_from_kernels_that_were_aborted(tmp_path):
    body = """
    attempts = []

    @hvd.elastic.run
    def train(state):
        attempts.append(state.weight)
        if len(attempts) == 1:
            Cuda.running, state.weight = {"allreduce"}, "half a sum"
            Kernels.has_failed = lambda _: hvd.rank() == 1 and len(attempts) == 1 and bool(Cuda.running)
        allreduce()
        state.commit()

    train(hvd.elastic.TorchState(weight="whole"))
    print("attempts:", attempts)
    """
    code, output = run_script(tmp_path, SIMULATED_JOB + body, flags=ELASTIC)
    assert code == 0 and output.count("attempts: ['whole', 'whole']") == 2 and "NCCL lost a peer" in output, output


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
    code, output = run_script(tmp_path, body, flags=ELASTIC)
    assert code and re.search("failed 5 times in a row.*the same again", output), output
