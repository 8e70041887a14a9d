"""What crosses an ssh session besides output: input, signals, and the user's ssh configuration."""

import signal
import sys

import namespaces
from namespaces import FAR
from ranks import HOROVODRUN
from waiting import wait_until

cluster = namespaces.cluster


def test_a_remote_command_in_the_users_configuration_is_overridden(cluster):
    (cluster.folder / "config").write_text("RemoteCommand tmux attach\n")
    ssh = cluster.folder / "bin/ssh"
    ssh.write_text(ssh.read_text().replace("-F none", f"-F {cluster.folder}/config"))
    launcher = cluster.start(cluster.near, [*HOROVODRUN, *cluster.ssh_flags, "-np", "1", "-H", FAR, "hostname"])
    assert launcher.communicate(timeout=40)[0] == "[0]<stdout>:far\n"


def test_input_and_a_warning_reach_another_host(cluster):
    program = (
        "import os, signal, time; signal.signal(signal.SIGUSR1, lambda *_: os._exit(0)); "
        "print(input()); open('up', 'w'); time.sleep(100)"
    )
    (cluster.folder / "typed").write_text("hello\n")
    command = [*HOROVODRUN, *cluster.ssh_flags, "-np", "1", "-H", FAR, sys.executable, "-c", program]
    launcher = cluster.start(cluster.near, ["sh", "-c", 'exec "$@" <typed', "sh", *command])
    wait_until((cluster.folder / "up").exists)
    launcher.send_signal(signal.SIGUSR1)
    assert (launcher.communicate(timeout=40)[0], launcher.returncode) == ("[0]<stdout>:hello\n", 0)
