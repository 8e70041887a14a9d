"""A Python that has PyTorch imported already, since importing it is most of a test job's time.

The launcher starts a small stand-in. A server forks the real process, which takes over the stand-in's descriptors,
directory, variables and namespaces. Each dies as the other does. Set COLD_PYTHON=1 to start every process in full.
"""

import contextlib
import functools
import json
import os
import select
import signal
import socket
import sys

FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@functools.cache
def command(*modules):
    """What to write in place of `python`, before a script. It has imported these `modules` too."""
    import atexit
    import subprocess
    import tempfile

    if os.environ.get("COLD_PYTHON"):
        return [sys.executable]
    folder = tempfile.TemporaryDirectory()
    address = os.path.join(folder.name, "socket")
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        serving = [sys.executable, __file__, "serve", str(listener.fileno()), *modules]
        # A forked process cannot use CUDA if its parent has, and by default torch.cuda.is_available() counts as use.
        variables = os.environ | {"OMP_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        server = subprocess.Popen(serving, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=variables)
    atexit.register(lambda: (server.communicate(), folder.cleanup()))
    stand_in = [sys.executable, "-S", __file__, address]
    subprocess.run([*stand_in, os.devnull], check=True)  # so that no job's clock runs while the server starts
    return stand_in


def stand_in(address, arguments):
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(address)
        socket.send_fds(line, [b"!"], [0, 1, 2])
        line.sendall(json.dumps([os.getpid(), os.getcwd(), dict(os.environ), arguments]).encode() + b"\n")
        for number in FORWARDED:
            signal.signal(number, lambda number, _: line.send(bytes([number])))
        status = int(line.recv(16) or 1)
    if status < 0:
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def serve(listener, modules):
    """Returns only in a forked worker, with its arguments."""
    import gc
    import importlib

    for name in ("torch", "torch._dynamo", "horovod.torch", "pytest", *modules):  # an optimizer would import the second
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as line:
            if not os.fork():
                listener.close()
                return fork_worker(line)
    os._exit(0)


def fork_worker(line):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    streams = socket.recv_fds(line, 1, 3)[1]
    with line.makefile("rb", buffering=0) as request:
        pid, directory, variables, arguments = json.loads(request.readline())
    if worker := os.fork():
        try:
            keep(worker, line)
        finally:
            os._exit(0)
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    take_place_of(pid)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(variables)
    return arguments


def take_place_of(pid):
    import ctypes

    os.sched_setaffinity(0, os.sched_getaffinity(pid))
    for kind in ("net", "uts", "mnt"):
        if os.readlink(f"/proc/{pid}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}"):
            with open(f"/proc/{pid}/ns/{kind}") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def keep(worker, line):
    import ctypes

    ended = ctypes.CDLL(None).syscall(434, worker, 0)  # pidfd_open, which conda's Python 3.10 lacks
    while ended not in select.select([line, ended], [], [])[0]:
        order = line.recv(1)
        os.kill(worker, order[0] if order else signal.SIGKILL)
        if not order:
            break
    status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    with contextlib.suppress(ProcessLookupError):
        os.killpg(worker, signal.SIGKILL)
    line.send(str(status).encode())


def run(arguments):
    import runpy

    sys.modules["torch"].seed()
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True)
    if "ROUNDEL_COORDINATOR" in os.environ:  # roundel.pth does this in a process that starts in full.
        __import__("horovod._startup")
    sys.argv = arguments
    sys.path[:1] = [os.path.dirname(arguments[0]), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        run(serve(socket.socket(fileno=int(sys.argv[2])), sys.argv[3:]))
    else:
        stand_in(sys.argv[1], sys.argv[2:])
