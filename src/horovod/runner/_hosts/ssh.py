"""Starting an agent on another host through ssh, and explaining why that failed."""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import re
import shlex
import subprocess
import tempfile

from horovod._errors import ArgumentError
from horovod._installation import roundel_version
from horovod.runner._hosts import ssh_bootstrap
from horovod.runner._hosts.connection import ProcessStream

# ssh refuses to run a command if the user's configuration has a RemoteCommand for that host.
_OPTIONS = ("BatchMode=yes", "RemoteCommand=none", "ConnectTimeout=8", "ServerAliveInterval=5", "ServerAliveCountMax=6")
# The remote shell sees only these constants and Python's path. LD_LIBRARY_PATH is sent first, on stdin, because a
# Python from `module load` cannot start without it.
_SHELL = 'IFS= read -r path; [ -z "$path" ] || export LD_LIBRARY_PATH="$path"; exec "$0" -c "$1"'
_PYTHON = "import sys; del sys.path[0]; import json; exec(json.loads(sys.stdin.buffer.raw.readline()))"
_GREETING = re.compile(f"{ssh_bootstrap.GREETING}(.*)\n".encode())
_KEPT_BYTES = 4096
_SSH_FAILED = 255
_FIXES = {
    "HAS CHANGED": "find out why its host key changed; if rightly, remove the old one with `ssh-keygen -R`",
    "Host key verification failed": "run `{login}` once, and accept its host key after checking the fingerprint",
    "Permission denied|Too many authentication": "make `{login}` work with no prompt: use ssh-copy-id, ssh-add or -i",
    "refused": "start sshd there or give its port with -p; where there is no sshd, use --coordinator",
    "resolve": "check the name's spelling, or list the host by its address",
    "timed out|No route|unreachable": "check the address, that the host is up, and that no firewall is in the way",
    "": "make `{login} true` work",
}


class SshStream(ProcessStream):
    """The stream to a remote agent. Anything that the remote shell prints before the agent's greeting is skipped."""

    def __init__(self, host: str, python: str, port: int | None, key: str | None, job_id: str) -> None:
        self._host, self._python = host, python
        self._flags = (["-p", str(port)] if port else []) + (["-i", key] if key else [])
        self._is_greeted = False
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 (close() closes it)
        options = [word for option in _OPTIONS for word in ("-o", option)]
        remote = shlex.join(["exec", "sh", "-c", _SHELL, python, _PYTHON])
        command, pipe = ["ssh", "-T", "-x", *options, *self._flags, "--", host, remote], subprocess.PIPE
        try:
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._stderr, start_new_session=True)
        except OSError as error:
            self._stderr.close()
            raise ArgumentError(
                f"cannot run ssh to reach {host}: {error.strerror}; install OpenSSH's client, or use --coordinator"
            ) from None
        super().__init__(process)
        with contextlib.suppress(OSError):  # If ssh has already failed, the first read reports why.
            self.write(_preamble(job_id))

    def read(self, timeout: float | None) -> bytes:
        if self._is_greeted:
            return super().read(timeout)
        received = b""
        while not (greeting := _GREETING.search(received)):
            received = received[-_KEPT_BYTES:] + super().read(timeout)
        facts, python = json.loads(greeting[1]), self._python
        if "error" in facts:
            raise ConnectionError(f"{python} cannot import Roundel there ({facts['error']}); install it on every host")
        if facts["version"] != (version := roundel_version()):
            raise ConnectionError(
                f"it has Roundel {facts['version']} and this host has {version}; install the same on every host"
            )
        self._is_greeted = True
        return received[greeting.end() :]

    def explain_end(self, status: int) -> str:
        end = os.fstat(self._stderr.fileno()).st_size
        tail = os.pread(self._stderr.fileno(), _KEPT_BYTES, max(0, end - _KEPT_BYTES)).decode(errors="replace")
        said = "".join(f"\n  ssh said: {line}" for line in tail.splitlines() if line.strip())
        if self._is_greeted:
            return f"ssh ended with status {status}{said}"
        if status == _SSH_FAILED:
            fix = next(fix for sign, fix in _FIXES.items() if re.search(sign, tail))
            login = shlex.join(["ssh", *self._flags, self._host])
            return f"ssh could not log in{said}\n  fix: {fix.format(login=login)}"
        return (
            f"ssh logged in, but {self._python} did not start (status {status}){said}\n"
            "  fix: install Python and Roundel at that path on every host, or share them over a network file system"
        )

    def close(self) -> None:
        super().close()
        self._stderr.close()


def _preamble(job_id: str) -> bytes:
    search_path = [os.path.abspath(folder) for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    program = f"{inspect.getsource(ssh_bootstrap)}\nstart({job_id!r}, {search_path!r})"
    libraries = os.environ.get("LD_LIBRARY_PATH", "").partition("\n")[0]
    return os.fsencode(f"{libraries}\n{json.dumps(program)}\n")
