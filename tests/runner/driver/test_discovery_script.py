import contextlib
from pathlib import Path

import fake_jobs
import psutil
from fake_jobs import discover

from waiting import wait_until

launch = fake_jobs.launch


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_a_hung_script_and_its_children_die_with_a_killed_launcher(launch):
    discover("sleep 100 & touch hung; wait")
    launcher = launch("-np 1 --host-discovery-script ./discover")
    wait_until(Path("hung").exists)
    descendants = psutil.Process(launcher.process.pid).children(recursive=True)
    launcher.process.kill()
    wait_until(lambda: not any(map(is_running, descendants)), seconds=20)
