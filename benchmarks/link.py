"""Two hosts on one machine: network namespaces joined by a link of limited rate. It needs root and iproute2."""

import contextlib
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

# The start of a command line that runs the rest on a host.
Host = Sequence[str]

_DEVICE, _NETWORK = "wire", "10.78.0"
# Ranks that see one /dev/shm would talk through it, and never cross the link.
_OWN_MEMORY = ("sh", "-c", 'mount --bind "$0" /dev/shm && exec "$@"')


def _do(command: str) -> None:
    try:
        subprocess.run(command.split(), check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"--link needs root, iproute2 and a rate such as 1gbit: {error}") from None


@contextlib.contextmanager
def _delayed_wire(names: Sequence[str], milliseconds: float) -> Iterator[None]:
    """Join two namespaces through VDE's wirefilter, which needs no netem in the kernel. It delays each direction."""
    inside = ["ip", "netns", "exec", names[0]]
    for tap in (_DEVICE, "far"):
        _do(f"ip -n {names[0]} tuntap add {tap} mode tap")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:

        def start(is_ready: Callable[[], bool], *command: str) -> None:
            process = subprocess.Popen([*inside, *command], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
            stack.callback(process.wait)
            stack.callback(process.kill)
            while not is_ready():
                if process.poll() is not None:
                    raise SystemExit("--delay needs Debian's vde-switch and vde-wirefilter")
                time.sleep(0.05)

        def has_far_end() -> bool:
            _do(f"ip -n {names[0]} link set far up")
            return b"LOWER_UP" in subprocess.check_output(["ip", "-n", names[0], "link", "show", "far"])

        switch = Path(folder, "switch")
        start((switch / "ctl").exists, "vde_switch", "--hub", "--tap", _DEVICE, "--sock", str(switch))
        start(has_far_end, "wirefilter", "-v", f"{switch}:tap://far", "-d", str(milliseconds))
        _do(f"ip -n {names[0]} link set far netns {names[1]}")
        _do(f"ip -n {names[1]} link set far name {_DEVICE}")
        yield


@contextlib.contextmanager
def two_hosts(rate: str, delay_milliseconds: float = 0) -> Iterator[list[Host]]:
    names = [f"roundel-bench-{os.getpid()}{side}" for side in "ab"]
    with contextlib.ExitStack() as stack:
        for name in names:
            _do(f"ip netns add {name}")
            stack.callback(_do, f"ip netns delete {name}")
            _do(f"mkdir /dev/shm/{name}")
            stack.callback(_do, f"rm -r /dev/shm/{name}")
        if delay_milliseconds:
            stack.enter_context(_delayed_wire(names, delay_milliseconds))
        else:
            _do(f"ip link add {_DEVICE} netns {names[0]} type veth peer name {_DEVICE} netns {names[1]}")
        for number, name in enumerate(names, 1):
            _do(f"ip -n {name} addr add {_NETWORK}.{number}/24 dev {_DEVICE}")
            _do(f"ip -n {name} link set {_DEVICE} up")
            _do(f"ip -n {name} link set lo up")
            _do(f"tc -n {name} qdisc add dev {_DEVICE} root tbf rate {rate} burst 256kb latency 50ms")
        # `ip netns exec` gives each command a mount namespace of its own.
        yield [("ip", "netns", "exec", name, *_OWN_MEMORY, f"/dev/shm/{name}") for name in names]


def elastic_launcher(hosts: Sequence[Host], folder: Path) -> tuple[list[str], list[str]]:
    """The start of horovodrun's command line on the first host, and the hosts' names.

    A script in `folder` takes the place of ssh, which only starts the second host's agent.
    """
    ssh = folder / "ssh"
    # It first leaves the first host's mounts, which hide the second's memory.
    second = shlex.join(["nsenter", "--target", str(os.getpid()), "--mount", *hosts[1]])
    ssh.write_text(f'#!/bin/sh\nfor command; do :; done\nexec {second} sh -c "$command"\n')
    ssh.chmod(0o700)
    variables = [f"PATH={folder}:{os.environ['PATH']}", f"GLOO_SOCKET_IFNAME={_DEVICE}"]
    return [*hosts[0], "env", *variables], [f"{_NETWORK}.1", f"{_NETWORK}.2"]


def rank_launchers(hosts: Sequence[Host], ranks: int) -> Iterator[list[str]]:
    """The start of each rank's command line. The hosts get equal shares, and every library torchrun's variables."""
    per_host = ranks // len(hosts)
    for rank in range(ranks):
        yield [
            *hosts[rank // per_host],
            *("env", f"RANK={rank}", f"WORLD_SIZE={ranks}", f"LOCAL_RANK={rank % per_host}"),
            *(f"LOCAL_WORLD_SIZE={per_host}", f"MASTER_ADDR={_NETWORK}.1", "MASTER_PORT=29500"),
            f"GLOO_SOCKET_IFNAME={_DEVICE}",
        ]
