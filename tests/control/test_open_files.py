import subprocess
import sys

WATCH_MANY_PIPES = """
import os, resource
from horovod._control import EventLoop
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 900))
loop = EventLoop()
for _ in range(200):
    loop.add_reader(os.pipe()[0], print)
print(resource.getrlimit(resource.RLIMIT_NOFILE))
"""


def test_an_event_loop_raises_the_soft_limit_as_far_as_the_hard_one():
    assert subprocess.check_output([sys.executable, "-c", WATCH_MANY_PIPES], text=True) == "(900, 900)\n"
