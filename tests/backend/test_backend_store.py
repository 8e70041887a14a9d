"""The store of hvd.init_process_group(), whose keys the coordinator keeps."""

import datetime

import psutil
import pytest
import torch
import torch.distributed as dist
from groups import default_group, needs_the_back_end

import horovod.torch as hvd
from ranks import SHM2, on_ranks, run_script

pytestmark = needs_the_back_end


def answers_of(store):
    return [
        store.set("text", "one"),
        store.get("text"),
        store.set("bytes", b"\x00\xff"),
        store.append("bytes", b"\x80"),
        store.multi_get(["bytes", "text"]),
        store.add("count", 5),
        store.add("count", -7),
        store.get("count"),
        store.compare_set("text", "other", "two"),
        store.compare_set("text", "one", "two"),
        store.compare_set("new", "other", "three"),
        store.compare_set("new", "", "three"),
        store.check(["text", "new"]),
        store.delete_key("new"),
        store.delete_key("new"),
        store.check(["text", "new"]),
    ]


@on_ranks(SHM2)
def test_it_answers_as_pytorchs_own_does_and_opens_no_port():
    with default_group() as (rank, _):
        store = dist.distributed_c10d._get_default_store()
        assert answers_of(dist.PrefixStore(str(rank), store)) == answers_of(dist.HashStore())
        assert store.num_keys() >= 3
        store.set(f"from {rank}", str(rank))
        assert store.get(f"from {1 - rank}").decode() == str(1 - rank)
        with pytest.raises(RuntimeError, match="timeout"):
            store.wait(["absent"], datetime.timedelta(seconds=0.1))
        assert not [each for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]
        hvd.barrier()


@on_ranks(SHM2)
def test_a_gloo_group_meets_through_it():
    with default_group():
        total = torch.ones(1)
        dist.all_reduce(total, group=dist.new_group(backend="gloo"))
        assert total.item() == 2


@pytest.mark.gpu(count=2)
def test_nccl_groups_meet_through_it_and_the_job_exits_without_destroying_them(tmp_path):
    body = """
    import torch.distributed as dist
    hvd.init_process_group()
    torch.cuda.set_device(hvd.local_rank())
    total = hvd.allreduce(torch.ones(1, device="cuda"), op=hvd.Sum)
    for group in (None, dist.new_group(), dist.new_group(backend="nccl")):
        dist.all_reduce(total, group=group)
    print("total", total.item())
    time.sleep(1.5)  # PyTorch's monitor looks at its store once a second.
    """
    code, output = run_script(tmp_path, body)
    assert code == 0 and output.count("total 16.0") == 2, output
