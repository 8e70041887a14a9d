"""A job of a fixed size ends on its first failure, and the launcher's last line names that failure."""

import re
import signal
from pathlib import Path

import fake_jobs
import pytest
from fake_jobs import KILL, generation, published, run_in_worker

launch = fake_jobs.launch
THREE = "-np 3 -H localhost:1,127.0.0.2:2"
LINGER = "threading.Thread(target=time.sleep, args=(100,)).start()"


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ("{}['row']", 1, "raised KeyError: 'row'"),
        (f"{LINGER}; {{}}['row']", 1, "raised KeyError: 'row'"),
        (KILL, 137, r"was killed by SIGKILL \(signal 9\)"),
        ("sys.exit(3)", 3, "exited with code 3, after 7 steps"),
        ("self.client._link.close(); time.sleep(100)", 1, "lost its connection"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", 1, r"froze: stopped by a signal for \d+ s"),
    ],
)
def test_the_first_failure_is_the_last_word(launch, fault, code, words):
    launcher = launch(THREE)
    generation(0)
    # A peer has only a second to report its own error before SIGTERM.
    run_in_worker(0, "signal.signal(signal.SIGTERM, signal.SIG_IGN); publish('set', 1)")
    published("set")
    run_in_worker(2, fault)
    exit_code, last = launcher.end()
    assert exit_code == code and re.match(rf"rank 2 on 127\.0\.0\.2 {words}", last)
    assert "HorovodInternalError" in launcher.log.read_text() and "HorovodInternalError" not in launcher.messages()
    assert ("Traceback" in launcher.messages()) == ("raised" in words)


@pytest.mark.parametrize(("status", "code", "words"), [(0, 1, "hvd.join()"), (5, 5, "after 7 steps")])
def test_a_rank_that_is_slow_to_exit_is_blamed_though_another_failed_before(launch, status, code, words):
    launcher = launch(THREE)
    generation(0)
    run_in_worker(1, f"self.client.tell('leave', how='exited'); publish('left', 1); time.sleep(2); os._exit({status})")
    published("left")
    run_in_worker(0, "raise HorovodInternalError('a peer has gone')")
    exit_code, last = launcher.end()
    assert exit_code == code and last.startswith(f"rank 1 on 127.0.0.2 exited with code {status}") and words in last


def test_a_silent_rank_is_only_late_unless_it_is_stopped_and_stalls_are_checked(launch):
    busy = "import ctypes; ctypes.PyDLL(None).sleep(11); publish('awake', 1)"
    checked = launch("-np 1")
    generation(0)
    run_in_worker(0, busy)
    Path("other").mkdir()
    unchecked = launch("-np 1 --no-stall-check", ["env", "-C", "other", *fake_jobs.FAKE_WORKER])
    published("other/generation0")
    run_in_worker("-other", "os.kill(os.getpid(), signal.SIGSTOP)")
    Path("do-other").rename("other/do0")
    published("awake")
    assert unchecked.process.poll() is None
    assert (checked.finish(), checked.messages(), unchecked.messages()) == (0, "", "")


def test_a_stall_past_the_limit_is_the_last_word(launch):
    launcher = launch("-np 2 --stall-check-shutdown-time-seconds 1")
    generation(0)
    run_in_worker(0, "self.wait_for_the_others()")
    assert launcher.end()[0] == 1
    assert re.match(r"rank 0 has waited \d+ s for rank 1 .* past the stall limit", launcher.messages())


def test_a_worker_that_dies_of_ctrl_c_leaves_the_others_their_time(launch):
    launcher = launch("-np 2")
    generation(0)
    run_in_worker(1, "try:\n publish('set', 1); time.sleep(100)\nfinally:\n time.sleep(5); publish('saved', 1)")
    published("set")
    launcher.process.send_signal(signal.SIGINT)
    assert launcher.end() == (130, "the job was stopped by SIGINT")
    assert Path("saved").exists()


def test_a_fixed_job_inside_an_elastic_one_is_not_elastic(launch):
    launcher = launch("-np 1 --min-np 1", [*fake_jobs.HOROVODRUN, "-np", "1", *fake_jobs.FAKE_WORKER])
    assert not {"ROUNDEL_ELASTIC_WORKER", "HOROVOD_ELASTIC"} & set(published("started0"))
    assert launcher.finish() == 0
