"""The back end on a release of PyTorch that is too old for it."""

from ranks import run_script


def test_an_old_release_is_named_and_gloo_and_horovod_still_work(tmp_path):
    code, output = run_script(
        tmp_path,
        """
        import pytest, torch.distributed as dist
        if torch.__version__ >= "2.7":
            sys.modules["horovod.torch._backend.process_group"].IS_SUPPORTED = False
        words = "needs PyTorch 2.7 or later, and this is 2"
        with pytest.raises(RuntimeError, match=words):
            hvd.init_process_group()
        place = {"rank": hvd.rank(), "world_size": 2}
        with pytest.raises(RuntimeError, match=words):
            dist.init_process_group("roundel", store=dist.FileStore("first", 2), **place)
        dist.init_process_group("gloo", store=dist.FileStore("second", 2), **place)
        hvd.init_process_group()
        dist.all_reduce(total := hvd.allreduce(torch.ones(1), op=hvd.Sum))
        print(f"total {total.item()}")
        dist.destroy_process_group()
        """,
        GLOO_SOCKET_IFNAME="lo",
    )
    assert code == 0 and output.count("total 4.0") == 2, output
