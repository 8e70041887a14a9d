import gc
import os
import random
import threading
import time

import pytest
import torch

import horovod.torch as hvd
from horovod.common.exceptions import MismatchError
from ranks import GLOO2, SHM2, SHM3, on_ranks
from waiting import wait_until


def assert_usable():
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum).item() == hvd.size()


@on_ranks()
def test_names_match_in_any_order_and_at_any_pace():
    shuffle = random.Random(hvd.rank())
    for _ in range(5):
        handles = {}
        for number in shuffle.sample(range(300), 300):
            tensor = torch.full((1 + number * 7,), float(number))
            handles[number] = hvd.allreduce_async(tensor, name=f"t{number}", op=hvd.Sum)
            if shuffle.random() < 0.02:
                time.sleep(0.002)
        for number in shuffle.sample(range(300), 300):
            assert hvd.synchronize(handles[number]).unique().tolist() == [number * hvd.size()]


@on_ranks(GLOO2)
def test_a_burst_of_payloads_stays_under_the_limit_of_a_message():
    handles = [hvd.allreduce_async(torch.full((2**14,), float(number)), op=hvd.Sum) for number in range(300)]
    for number, handle in enumerate(handles):
        assert hvd.synchronize(handle).unique().tolist() == [2 * number]


@on_ranks()
def test_asynchronous_work_proceeds_without_a_waiter():
    if hvd.rank() == 0:
        handle = hvd.allreduce_async(torch.ones(50_000), name="alone", op=hvd.Sum)
        assert not hvd.poll(handle)
    hvd.barrier()
    if hvd.rank() != 0:
        handle = hvd.allreduce_async(torch.ones(50_000), name="alone", op=hvd.Sum)
    wait_until(lambda: hvd.poll(handle))
    assert hvd.synchronize(handle)[-1] == hvd.size()


@on_ranks()
def test_several_threads():
    totals = {}

    def work(number):
        each = (hvd.allreduce(torch.full((1 + 999 * number,), 1.0 * turn), name=f"{number}") for turn in range(100))
        totals[number] = sum(result[0].item() for result in each)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(1, 4)]
    for thread in threads:
        thread.start()
    work(0)
    for thread in threads:
        thread.join()
    assert totals == dict.fromkeys(range(4), 4950.0)


@on_ranks()
@pytest.mark.parametrize("fault", ["shape", "dtype", "op", "root", "collective"])
def test_a_mismatch_names_both_sides_and_leaves_the_job_usable(fault):
    odd, ones = hvd.rank() == 1, torch.ones(3)
    call, words = {
        "shape": (lambda: hvd.allreduce(torch.ones(3 + odd), name="x"), ["[3]", "[4]"]),
        "dtype": (lambda: hvd.allgather(ones.int() if odd else ones, name="x"), ["float32", "int32"]),
        "op": (lambda: hvd.allreduce(ones, name="x", op=hvd.Max if odd else hvd.Sum), ["Sum", "Max"]),
        "root": (lambda: hvd.synchronize(hvd.broadcast_async(ones, int(odd), name="x")), ["root rank is 0", "but 1"]),
        "collective": (lambda: (hvd.allgather if odd else hvd.allreduce)(ones, name="x"), ["allgather", "allreduce"]),
    }[fault]
    with pytest.raises(MismatchError) as caught:
        call()
    others = "on rank 0" if hvd.size() == 2 else "on ranks 0, 2"
    assert all(word in str(caught.value) for word in ["'x'", others, "on rank 1", *words]), caught.value
    assert_usable()


@on_ranks(SHM2)
def test_a_name_is_taken_until_its_handle_is_collected():
    handle = hvd.allreduce_async(torch.ones(1), name="twice")
    time.sleep(0.05)
    with pytest.raises(ValueError, match=r"'twice'.*still in flight"):
        hvd.allreduce_async(torch.ones(1), name="twice")
    hvd.synchronize(handle)
    hvd.allreduce_async(torch.ones(1), name="twice")
    hvd.barrier()
    assert hvd.allreduce(torch.ones(1), name="twice").item() == 1


@on_ranks(SHM2)
def test_bad_arguments_are_refused_at_once():
    ones = torch.ones(4)
    for call, words in [
        (lambda: hvd.allreduce([1.0]), "needs a torch.Tensor"),
        (lambda: hvd.allreduce(ones.to_sparse(), name="s"), "'s' needs a dense tensor"),
        (lambda: hvd.allreduce(ones.to("meta")), "device 'meta'"),
        (lambda: hvd.allreduce(ones.bool(), name="b"), "'b' cannot take the Average of a torch.bool"),
        (lambda: hvd.allreduce(ones.cfloat(), op=hvd.Max), "Max of a torch.complex64"),
        (lambda: hvd.allreduce(ones.int(), op=hvd.Adasum), "Adasum of a torch.int32"),
        (lambda: hvd.allreduce(ones, op="sum"), "op must be one of"),
        (lambda: hvd.allreduce(ones, average=True, op=hvd.Sum), "average="),
        (lambda: hvd.allreduce(ones, name=3), "string as its name"),
        (lambda: hvd.allreduce(ones, compression="fp16"), "compression must be"),
        (lambda: hvd.allreduce(ones, process_set=hvd.ProcessSet([0])), "not registered"),
        (lambda: hvd.allreduce_(ones[:1].expand(3)), "expanded"),
        (lambda: hvd.grouped_allreduce([]), "empty list"),
        (lambda: hvd.broadcast(ones, 2), "root_rank 2 is out of range"),
        (lambda: hvd.broadcast(ones, -1), "root_rank -1 is out of range"),
        (lambda: hvd.alltoall(ones, [1, 2], name="a"), r"'a' got splits \[1, 2\].*4 rows"),
        (lambda: hvd.alltoall(ones, torch.tensor([2.0, 2.0])), "whole number"),
        (lambda: hvd.alltoall(ones[:3]), "evenly"),
        (lambda: hvd.reducescatter(ones[0]), "scalar"),
        (lambda: hvd.synchronize(7), "handle"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    assert_usable()


@on_ranks(SHM2, GLOO2)
def test_init_again_after_shutdown():
    before = hvd.rank(), len(os.listdir("/proc/self/fd"))
    for _ in range(6):
        hvd.shutdown()
        assert not hvd.is_initialized()
        for call in (hvd.rank, hvd.local_size, hvd.barrier, lambda: hvd.allreduce(torch.ones(1))):
            with pytest.raises(ValueError, match=r"hvd\.init\(\)"):
                call()
        hvd.init()
        assert_usable()
    assert hvd.rank() == before[0] and len(os.listdir("/proc/self/fd")) <= before[1] + 3  # Gloo's own count wavers


@on_ranks(SHM3, GLOO2)
def test_a_waiting_or_idle_rank_uses_no_cpu():
    hvd.synchronize(hvd.allreduce_async(torch.ones(1)))
    gc.collect()  # A full collection takes longer than the allowance, so none must be due.
    hvd.barrier()
    start = time.process_time()
    if hvd.rank() == 0:
        time.sleep(3)
    hvd.barrier()
    assert max(hvd.allgather_object(time.process_time() - start)) < 0.3  # a tenth of the time


@on_ranks(SHM2, GLOO2)
def test_a_forked_child_knows_its_rank_and_leaves_the_job_alone():
    rank = hvd.rank()
    if (child := os.fork()) == 0:
        try:
            hvd.barrier()
        except ValueError as error:
            same = hvd.rank() == rank
            hvd.shutdown()
            os._exit(0 if same and "forked" in str(error) else 1)
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert_usable()
