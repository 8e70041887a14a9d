"""input() and breakpoint() in workers, and choosing whose output is shown."""

import contextlib
import os
import pty
import select
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
from fake_jobs import FAKE_WORKER, HOROVODRUN, published, run_in_worker

from waiting import wait_until

pytestmark = pytest.mark.usefixtures("in_empty_folder")
RANK = "import os, sys\nrank = int(os.environ['RANK'])\n"
TAKE_TERMINAL = "import os, sys; os.close(os.open(os.ttyname(0), os.O_RDWR)); os.execvp(sys.argv[1], sys.argv[1:])"


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)


def job(body, *flags):
    Path("job.py").write_text(RANK + body)
    return [*HOROVODRUN, "-np", "2", *flags, sys.executable, "job.py"]


class Terminal:
    def __init__(self, command):
        self.screen = ""
        self._ours, theirs = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        command = [sys.executable, "-c", TAKE_TERMINAL, *command]
        self.process = subprocess.Popen(command, start_new_session=True, **streams)
        os.close(theirs)

    def read(self):
        with contextlib.suppress(OSError):
            while select.select([self._ours], [], [], 0)[0] and (data := os.read(self._ours, 4096)):
                self.screen += data.decode().replace("\r", "")
        return self.screen

    def answer(self, prompt, line):
        wait_until(lambda: self.read().endswith(prompt), 20)
        os.write(self._ours, f"{line}\n".encode())
        self.screen += "|"  # so that the same prompt is not answered twice

    def close(self):
        self.process.kill()
        self.process.wait()
        print(self.read())
        os.close(self._ours)


def test_input_works_on_rank_0():
    with contextlib.closing(Terminal(job("print(repr(sys.stdin.read()) if rank else 'hi ' + input('Name? '))"))) as tty:
        wait_until(lambda: "[1]<stdout>:''" in tty.read())
        tty.answer("[0]<stdout>:Name? ", "Ada")
        assert tty.process.wait(20) == 0
        assert tty.read().endswith("Name? |Ada\n[0]<stdout>:hi Ada\n")


@pytest.mark.parametrize("reader", ["print(len(sys.stdin.buffer.read()))", "os.close(0); print(3000000 * (1 - rank))"])
def test_piped_input_goes_to_rank_0_whether_or_not_it_is_read(reader):
    done = subprocess.run(job(reader), input=bytes(3_000_000), capture_output=True, timeout=25)
    assert (sorted(done.stdout.split()), done.stderr) == ([b"[0]<stdout>:3000000", b"[1]<stdout>:0"], b"")


def test_a_launcher_in_the_background_leaves_the_terminal_alone():
    command = job("import time\nopen('up', 'w')\nwhile not os.path.exists('typed'): time.sleep(0.01)")
    script = (
        f"{shlex.join(command)} & until [ -e up ]; do sleep 0.05; done; printf go:; wait $! && read a && echo got $a"
    )
    with contextlib.closing(Terminal(["bash", "-mc", script])) as tty:
        tty.answer("go:", "mine")
        Path("typed").touch()
        assert tty.process.wait(20) == 0
        assert "got mine" in tty.read()


def test_a_breakpoint_gives_a_prompt_on_any_rank():
    body = "value = 40 + rank\nif rank: breakpoint()\nvalue += 1\nif rank: print('then', value)\n"
    with contextlib.closing(Terminal(job(body, "--output-ranks", "0"))) as tty:
        for line in ("p value", "next", "p value", "value = 7", "continue"):
            tty.answer("[1]<pdb>:(Pdb) ", line)
        assert tty.process.wait(20) == 0
        assert all(text in tty.read() for text in ("job.py(5)", "<pdb>:41\n", "<pdb>:42\n", "[1]<stdout>:then 7"))


def test_workers_take_turns_at_the_prompt():
    with contextlib.closing(Terminal(job("breakpoint()\npass"))) as tty:
        for line in ("p rank + 70", "continue") * 2:
            tty.answer("(Pdb) ", line)
        assert tty.process.wait(20) == 0
        assert "[0]<pdb>:70\n" in tty.read() and "[1]<pdb>:71\n" in tty.read()


def test_time_at_a_prompt_does_not_count_toward_the_stall_limit():
    command = [*HOROVODRUN, "-np", "2", "--stall-check-shutdown-time-seconds", "2", *FAKE_WORKER]
    with contextlib.closing(Terminal(command)) as tty:
        published("generation0")
        run_in_worker(1, "breakpoint()\npass")
        wait_until(lambda: "(Pdb) " in tty.read())
        run_in_worker(0, "self.wait_for_the_others()")
        time.sleep(4)
        assert "stall limit" not in tty.read()
        tty.answer("(Pdb) ", "continue")
        assert tty.process.wait(20) == 1
        assert "stall limit" in tty.read()


def test_a_signal_ends_a_job_at_a_prompt():
    with contextlib.closing(Terminal(job("breakpoint()\npass"))) as tty:
        wait_until(lambda: "(Pdb) " in tty.read())
        tty.process.terminate()
        assert tty.process.wait(20) == 143


def test_a_breakpoint_with_no_input_fails_the_job():
    done = subprocess.run(job("if rank: breakpoint()\npass"), stdin=subprocess.DEVNULL, capture_output=True, timeout=25)
    assert done.returncode == 1 and b"BdbQuit" in done.stderr


def test_only_chosen_ranks_are_shown_errors_aside():
    command = job("print('out'); print('err', file=sys.stderr)", "--output-ranks", "1", "--output-filename", "logs")
    done = subprocess.run(command, capture_output=True, text=True, timeout=25)
    assert (done.stdout, sorted(done.stderr.split())) == ("[1]<stdout>:out\n", ["[0]<stderr>:err", "[1]<stderr>:err"])
    assert Path("logs/rank.0/stdout").read_text() == "[0]<stdout>:out\n"
