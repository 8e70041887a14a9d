"""One rank of a job that another launcher has started. Its arguments name the steps to take before it reports."""

import json
import os
import sys
import time

import psutil
import torch
import torch.distributed as dist

import horovod.torch as hvd


def total(**options):
    return hvd.allreduce(torch.tensor([hvd.rank() + 1.0]), op=hvd.Sum, **options).item()


def listening():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}


def again():
    hvd.init()
    total()
    hvd.shutdown()


def own_group():
    dist.init_process_group("gloo")
    ones = torch.ones(1)
    dist.all_reduce(ones)
    assert ones.item() == dist.get_world_size()


def roundel_group():
    dist.init_process_group("roundel")


def report_refusal():
    from mpi4py import MPI

    try:
        hvd.init(comm=MPI.COMM_WORLD)
    except hvd.HorovodInternalError as error:
        print(error, flush=True)
    sys.exit()


def die_once():
    """Rank 0 dies inside init(), which leaves its invitation behind."""
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        if os.environ["RANK"] == "0":
            os.environ["HOROVOD_START_TIMEOUT"] = "1e-9"
            try:
                hvd.init()
            finally:
                os._exit(1)
        sys.exit(1)


def communicators():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    half = world.Split(world.rank % 2, -world.rank)
    hvd.init(comm=half)
    assert (hvd.rank(), hvd.size()) == (half.rank, half.size)
    assert hvd.allgather_object(world.rank) == half.allgather(world.rank)
    hvd.shutdown()

    split, whole = hvd.ProcessSet(half), hvd.ProcessSet(world.Dup())
    hvd.init(comm=world, process_sets=[split, whole])
    assert total(process_set=split) == half.allreduce(world.rank + 1)
    assert total(process_set=whole) == total()
    last_two = hvd.add_process_set(world.Split(0 if world.rank else MPI.UNDEFINED))
    assert last_two.ranks == [1, 2]
    assert not world.rank or total(process_set=last_two) == 5
    hvd.shutdown()


def apart():
    """Rank 0 has finished before the others begin."""
    first = os.environ["RANK"] == "0"
    if not first:
        time.sleep(1)
    hvd.init(comm=[0] if first else [1, 2])


STEPS = {"init": hvd.init} | {
    step.__name__: step for step in (again, own_group, roundel_group, report_refusal, die_once, communicators, apart)
}

if __name__ == "__main__":
    inherited = listening()  # MPICH leaks its own socket
    for step in sys.argv[1:]:
        STEPS[step]()
    hvd.init()
    report = {
        "place": [hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size()],
        "exported": [int(os.environ[f"HOROVOD_{name}"]) for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
        "listens": [address.ip for address in listening() - inherited],
        "total": total(),
    }
    os.write(1, f"REPORT {json.dumps(report)}\n".encode())
    if dist.is_initialized():
        dist.destroy_process_group()
