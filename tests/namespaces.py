"""Two hosts in network namespaces, the far one with a real sshd. Import `cluster` into a test file to use it.

Like many real machines, both have a name that does not resolve, a /dev/shm of their own, and a container bridge with
the same address. They share the file system, except for `private`, a folder that the far host sees empty.
"""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess

import pytest

from waiting import wait_until

NEAR, FAR, BRIDGE, SSH_PORT = "10.81.0.1", "10.81.0.2", "10.82.0.1", "2222"
SSHD = "/usr/sbin/sshd"
BOOT = """set -e
hostname "$1"; mount -t tmpfs -o size=64m none /dev/shm; mount -t tmpfs none /run; mkdir /run/sshd
[ "$1" = near ] || mount -t tmpfs none "$2"
echo up; exec cat
"""


class Machine:
    """A simulated host, which lasts as long as the process that holds its namespaces."""

    def __init__(self, name, private):
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", BOOT, "sh", name, private]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not self.holder.stdout.readline():
            self.holder.communicate()
            pytest.skip("this machine does not let root make namespaces")
        self.network = os.readlink(f"/proc/{self.holder.pid}/ns/net")

    def prefix(self, folder="/"):
        """The command prefix that runs a program on this host."""
        return ["nsenter", "-t", str(self.holder.pid), "--net", "--uts", "--mount", "env", "-C", str(folder)]

    def shell(self, line):
        return subprocess.check_output([*self.prefix(), "sh", "-ec", line], text=True)

    def pids(self):
        found = []
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/ns/net") == self.network:
                    found.append(int(pid))
        return found

    def close(self):
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.holder.communicate()


class Cluster:
    def __init__(self, folder, stack):
        self.folder, self.private, self._stack = folder, folder / "private", stack
        self.private.mkdir()
        self.near, self.far = (
            stack.enter_context(contextlib.closing(Machine(name, self.private))) for name in ("near", "far")
        )
        for host in (self.near, self.far):
            host.shell(f"ip link add docker0 type bridge; ip addr add {BRIDGE}/24 dev docker0")
            host.shell("ip link set docker0 up; ip link set lo up")
        self.connect("wire", NEAR, FAR)
        self._start_sshd()
        self.ssh_flags = ["-p", SSH_PORT, "-i", str(folder / "user_key")]
        self.environment = os.environ | {"PATH": f"{folder}/bin:{os.environ['PATH']}"}
        self.environment["ROUNDEL_SECRET"] = secrets.token_hex(16)

    def connect(self, name, near_address, far_address):
        self.near.shell(f"ip link add {name} type veth peer name {name} netns {self.far.holder.pid}")
        for host, address in ((self.near, near_address), (self.far, far_address)):
            host.shell(f"ip addr add {address}/24 dev {name}; ip link set {name} up")
        # The kernel takes up to a second to report the carrier.
        wait_until(lambda: all("state UP" in host.shell(f"ip link show {name}") for host in (self.near, self.far)))

    def start(self, host, command, folder=None, **variables):
        """Start a command, whose stdout and stderr arrive as text on one pipe."""
        process = subprocess.Popen(
            [*host.prefix(folder or self.folder), *map(str, command)],
            env=self.environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def _start_sshd(self):
        folder = self.folder
        for key in ("user_key", "host_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        (folder / "known_hosts").write_text(f"[{FAR}]:{SSH_PORT} {(folder / 'host_key.pub').read_text()}")
        # Stands in for the far host's shell profile.
        (folder / "profile").write_text("printf 'Welcome to far'\n")
        (folder / "sshd_config").write_text(
            f"Port {SSH_PORT}\nHostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\nUsePAM no\n"
            f'StrictModes no\nPidFile none\nForceCommand . {folder}/profile; eval "$SSH_ORIGINAL_COMMAND"\n'
        )
        (folder / "bin").mkdir()
        options = f"-F none -o UserKnownHostsFile={folder}/known_hosts -o IdentityAgent=none"
        (folder / "bin/ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} {options} "$@"\n')
        (folder / "bin/ssh").chmod(0o700)
        self.far.shell(f"{SSHD} -f {folder}/sshd_config")
        wait_until(lambda: SSH_PORT in self.far.shell("ss -ltn"))


@pytest.fixture
def cluster(tmp_path):
    if os.geteuid():
        pytest.skip("network namespaces need root")
    if missing := [name for name in (SSHD, "ssh", "ip", "unshare", "nsenter") if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    with contextlib.ExitStack() as stack:
        yield Cluster(tmp_path, stack)
