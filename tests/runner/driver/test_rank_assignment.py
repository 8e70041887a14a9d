import pytest

from horovod.runner._driver.rank_assignment import worker_defaults
from horovod.runner._hosts.listed_hosts import portable_environment


@pytest.mark.parametrize(("ranks", "threads"), [(3, "2"), (16, "1"), (2, "4")])
def test_ranks_share_the_cores(ranks, threads):
    assert worker_defaults(8, ranks, ("h", 2), "")["OMP_NUM_THREADS"] == threads


def test_what_describes_one_host_stays_there():
    kept = {"PATH": "/bin", "NCCL_DEBUG": "INFO", "HOME_DATA": "a 'b'"}
    assert (
        portable_environment(
            kept | {"HOME": "/h", "SSH_AUTH_SOCK": "s", "BASH_FUNC_ml%%": "() { x; }", "f": "() { y; }"}
        )
        == kept
    )
