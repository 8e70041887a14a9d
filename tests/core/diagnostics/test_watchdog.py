import re
import sys
import threading
import time

import pytest
import torch

import horovod.torch as hvd
from horovod.common.exceptions import DeadlockError
from ranks import GLOO3, SHM2, SHM3, on_ranks, run_script


def train(steps, **options):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model.named_parameters(), **options)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    return model, optimizer


def deadlock_in(action):
    with pytest.raises(DeadlockError) as raised:
        action()
    hvd.shutdown()
    hvd.init()
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == hvd.size()
    return str(raised.value)


@on_ranks(SHM3, GLOO3)
def test_a_rank_with_a_batch_fewer_raises_everywhere_with_one_table():
    def run():
        train(1 if hvd.rank() == 1 else 2)
        hvd.allreduce(torch.ones(1), name="loss")

    text = deadlock_in(run)
    (short,) = re.findall(r"rank 1 .* waits in allreduce 'loss' .*test_watchdog.py:\d+ +(\d+)\n", text)
    assert re.search(r"ranks? 0.* waits in optimizer.step\(\) .*test_watchdog.py:\d+ ", text)
    assert int(short) >= 1 and "If rank 1 ran out of data first, call hvd.join()" in text


@on_ranks(SHM3)
def test_a_cycle_through_several_process_sets():
    sets = [hvd.add_process_set([first, (first + 1) % 3]) for first in range(3)]
    text = deadlock_in(lambda: hvd.barrier(sets[hvd.rank()]))
    assert "process set [0,2]" in text and "in the same order" in text


@on_ranks(SHM3)
def test_backward_lets_go_of_a_peer_that_waits_in_another_process_set():
    pair = hvd.add_process_set([0, 1])
    model, optimizer = train(0, process_set=pair)
    if hvd.rank() == 0:
        model(torch.ones(2)).sum().backward()
    hvd.barrier()
    optimizer.step()
    if pair.included():
        assert model.bias.grad == 0.5
    hvd.remove_process_set(pair)


@on_ranks(SHM2)
def test_a_running_thread_that_uses_collectives_is_no_deadlock():
    mine, other = ("a", "b") if hvd.rank() else ("b", "a")

    def later():
        hvd.allreduce(torch.ones(1), name="first")
        time.sleep(5)
        hvd.allreduce(torch.ones(1), name=other, op=hvd.Sum)

    thread = threading.Thread(target=later)
    thread.start()
    assert hvd.allreduce(torch.ones(1), name=mine, op=hvd.Sum) == 2
    thread.join()


def test_a_thread_that_has_the_ident_of_an_ended_one_does_not_hide_a_deadlock(tmp_path):
    body = """
        import threading

        hvd.init()
        ended = threading.Thread(target=hvd.barrier)
        ended.start()
        ended.join()
        time.sleep(0.5)  # The C library hands out an ident again once its thread has left the kernel too.
        threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
        hvd.allreduce(torch.ones(1), name=f"only on rank {hvd.rank()}")
    """
    code, output = run_script(tmp_path, body, 2, ["--stall-check-shutdown-time-seconds", "30"])
    assert code and "Deadlock" in output, output


LATE = """
    hvd.init()
    for name, cue in (("warned", "in allreduce 'warned'"), ("too late", "never comes")):
        while hvd.rank() == 1 and cue not in open("output").read():
            time.sleep(0.2)
        hvd.allreduce(torch.ones(1), name=name)
        print("passed", name)
        if hvd.rank() == 0:  # or it has only a second to print its error
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
"""


def test_a_late_rank_earns_a_warning_and_then_meets_the_limit(tmp_path):
    flags = ["--stall-check-warning-time-seconds", "1", "--stall-check-shutdown-time-seconds", "5"]
    through_a_file = ["sh", "-c", '"$@" >output 2>&1; code=$?; cat output; exit $code', "sh"]
    code, output = run_script(tmp_path, LATE, flags=flags, prefix=through_a_file)
    assert re.search(r"rank 0 has waited \d s for rank 1 in allreduce 'warned'", output), output
    assert re.search(r"rank 1 .* runs +job.py:[67] ", output) and output.count("passed warned") == 2, output
    assert code and "StallError" in output and "past the stall limit of 5 s" in output


def test_under_torchrun_a_peer_names_the_first_failure(tmp_path):
    body = """
        hvd.init()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        hvd.barrier()
        if hvd.rank() == 2:
            raise KeyError("bad row")
        hvd.barrier()
    """
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    prefix = [*torchrun, "--nproc-per-node=3", "--no-python"]
    code, output = run_script(tmp_path, body, ranks=0, prefix=prefix, ROUNDEL_TRANSPORT="gloo")
    assert code and len(re.findall(r"failed: rank 2 on \S+ raised KeyError: 'bad row'", output)) == 2, output


def test_an_uncaught_deadlock_is_the_launchers_last_word(tmp_path):
    code, output = run_script(tmp_path, "hvd.init()\nhvd.allreduce(torch.ones(1), name=f'loss{hvd.rank()}')")
    *_, first, second, fix = output.splitlines()
    assert code == 1 and "allreduce 'loss0'" in first and "allreduce 'loss1'" in second, output
    assert fix.startswith("horovodrun: Every rank must make the same calls")


def test_a_rank_that_leaves_early_gets_the_advice_though_it_is_slow_to_exit(tmp_path):
    body = """
        import ctypes

        libc = ctypes.CDLL(None)  # Its handlers run after Python's, and so after the rank has left the job.
        libc.__cxa_atexit(libc.sleep, ctypes.c_void_p(100 * int(os.environ["RANK"])), None)
        hvd.init()
        for _ in range(2 - hvd.rank()):
            hvd.allreduce(torch.ones(1))
    """
    code, output = run_script(tmp_path, body)
    assert code == 1 and "killed rank 1" in output and "while other ranks still needed it" in output, output
