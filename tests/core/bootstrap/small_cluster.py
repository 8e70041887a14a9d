"""Two network namespaces joined by a veth pair, and a one-node Slurm inside the first."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from waiting import wait_until

FIRST_ADDRESS = "10.79.0.1"


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


@contextlib.contextmanager
def two_hosts():
    """Yield the command prefix that enters each. Both have this machine's name, and a bridge that leads nowhere."""
    require("ip")
    if os.geteuid():
        pytest.skip("network namespaces need root")
    names = [f"launchers{os.getpid()}{side}" for side in "ab"]
    with contextlib.ExitStack() as stack:
        for name in names:
            if subprocess.run(["ip", "netns", "add", name]).returncode:
                pytest.skip("this machine allows no network namespaces")
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        steps = [f"-n {name} link add decoy type veth peer name nowhere" for name in names]
        steps.append(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for number, name in enumerate(names, 1):
            steps += [f"-n {name} addr add 172.17.0.1/16 dev decoy", f"-n {name} addr add 10.79.0.{number}/24 dev wire"]
            steps += [f"-n {name} link set {device} up" for device in ("lo", "decoy", "nowhere", "wire")]
        for step in steps:
            subprocess.run(["ip", *step.split()], check=True)
        # Unlike `ip netns exec`, this leaves /sys/fs/cgroup in view.
        yield [["nsenter", f"--net=/run/netns/{name}"] for name in names]


@contextlib.contextmanager
def slurm(enter):
    """Yield the command prefix under which srun finds this cluster."""
    require("munged", "slurmctld", "slurmd", "srun", "sinfo")
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder, node = Path(name), socket.gethostname().partition(".")[0]
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "slurm.conf").write_text(
            f"""
            ClusterName=test
            SlurmctldHost={node}({FIRST_ADDRESS})
            AuthInfo=socket={folder}/munge
            StateSaveLocation={folder}/state
            SlurmdSpoolDir={folder}/spool
            SlurmctldPidFile={folder}/slurmctld.pid
            SlurmdPidFile={folder}/slurmd.pid
            ProctrackType=proctrack/linuxproc
            SlurmdParameters=config_overrides
            ReturnToService=2
            NodeName={node} NodeAddr={FIRST_ADDRESS} CPUs=4
            PartitionName=all Nodes=ALL Default=YES State=UP
            """
        )
        prefix = [*enter, "env", f"SLURM_CONF={folder}/slurm.conf"]
        log = stack.enter_context((folder / "log").open("w"))

        def start(*command):
            daemon = stack.enter_context(subprocess.Popen([*prefix, *command], stdout=log, stderr=log, cwd=folder))
            stack.callback(daemon.terminate)

        def wait_for_daemon(is_ready):
            try:
                wait_until(is_ready, seconds=40)
            except AssertionError:
                pytest.fail((folder / "log").read_text())

        files = {"key-file": "key", "socket": "munge", "pid-file": "munged.pid", "seed-file": "seed"}
        start("munged", "--foreground", "--force", *(f"--{flag}={folder / file}" for flag, file in files.items()))
        wait_for_daemon((folder / "munge").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_for_daemon(
            lambda: subprocess.run([*prefix, "sinfo", "-ho", "%t"], capture_output=True).stdout == b"idle\n"
        )
        yield prefix
