"""What a rank needs to reach a coordinator that rank 0 runs, and how it comes by the secret.

[Note: Passing the secret]
Anyone may read a ConnectInfo, so it can go through torchrun's store, a port or MPI. The secret never goes with it.
Either the user has given every rank ROUNDEL_SECRET, or rank 0 writes one to a file that only this user can read, in the
folders that hosts usually share. A rank that reaches the coordinator and finds no such file is locked out. It raises,
and tells rank 0 through the same public channel, so that the other ranks raise too.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import os
import tempfile
import time
from collections.abc import Sequence
from typing import NamedTuple

from horovod import _variables
from horovod._control import Credentials, rpc
from horovod._core.bootstrap.private_files import PrivateFile, shared_folders
from horovod._errors import ArgumentError

_CONNECT_SECONDS = 3.0  # for each of the host's addresses
_FILE_SECONDS = 3.0  # for a new file to show on another host
_SAME_SECRET = "Set ROUNDEL_SECRET to the same value on every rank, or on none."
LOCKED_OUT = (
    "has no private way to get the job's secret: it cannot read a file that rank 0 writes in TMPDIR, the home folder "
    "or the working directory. Run `export ROUNDEL_SECRET=$(openssl rand -hex 32)` once, and give every rank "
    "that value."
)


class LockedOut(ArgumentError):
    """See [Note: Passing the secret]."""

    def __init__(self, rank: int) -> None:
        super().__init__(f"rank {rank} {LOCKED_OUT}")


def given_secret() -> str | None:
    return os.environ.get(_variables.SECRET) or None


class ConnectInfo(NamedTuple):
    """What rank 0 publishes, so that the other ranks can connect to its coordinator."""

    addresses: Sequence[str]
    port: int
    job: str
    is_secret_given: bool
    is_tmpdir_shared: bool  # All ranks have rank 0's TMPDIR, so the secret need be written nowhere else.

    @classmethod
    def parse(cls, text: str) -> ConnectInfo:
        """Raises LookupError for any other text, since a board may hold what another program has put there."""
        with contextlib.suppress(ValueError, RecursionError):
            match json.loads(text):
                case [[*addresses], int(port), str(job), bool(is_secret_given), bool(is_tmpdir_shared)]:
                    if 0 < port < 2**16 and all(isinstance(address, str) for address in addresses):
                        return cls(addresses, port, job, is_secret_given, is_tmpdir_shared)
        raise LookupError("what stands in place of its address is not from this version of Roundel")

    def job_secret(self, secret: str) -> str:
        """Return the coordinator's secret, which depends on all that is published.

        So jobs that were given one secret cannot be mistaken for each other. And if someone publishes another address,
        to pass a rank's messages on and read them, the coordinator refuses that rank.
        """
        return hmac.digest(secret.encode(errors="surrogateescape"), json.dumps(self).encode(), "sha256").hex()

    def secret_file(self) -> PrivateFile:
        others = [] if self.is_tmpdir_shared else shared_folders()
        return PrivateFile([tempfile.gettempdir(), *others], f"secret/{self.job}")

    def report_of(self, rank: int) -> str:
        """Return the words with which a rank says that it is locked out."""
        return f"{self.job} {rank}"

    def rank_in(self, report: str) -> int | None:
        job, _, rank = report[:64].partition(" ")
        return int(rank) if job == self.job and rank.isdecimal() else None

    def find_credentials(self, rank: int) -> Credentials:
        """Try each address, and return the credentials for the first that answers. Raise LookupError if none does."""
        if self.is_secret_given and not given_secret():
            raise ArgumentError(f"Rank 0 has ROUNDEL_SECRET, and this rank does not. {_SAME_SECRET}")
        secret = given_secret() or self.secret_file().read() or self._await_secret(rank)
        try:
            return self._connect(self.job_secret(secret))
        except PermissionError as error:
            if given_secret():
                raise ArgumentError(f"Rank 0 holds a different secret. {_SAME_SECRET}") from None
            raise LookupError(str(error)) from None

    def _await_secret(self, rank: int) -> str:
        """Raises LookupError if the coordinator is gone, since this may be the ConnectInfo from before a restart."""
        with contextlib.suppress(PermissionError):  # A refusal shows that the coordinator listens.
            self._connect("")
        deadline = time.monotonic() + _FILE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(rpc.TICK_SECONDS)
            if secret := self.secret_file().read():
                return secret
        # A refusal for the first rank that was locked out may have ended the coordinator by now.
        raise LockedOut(rank)

    def _connect(self, secret: str) -> Credentials:
        """Raises PermissionError if a coordinator has refused the secret, and LookupError if none has answered."""
        failures, is_refused = [], False
        for address in self.addresses:
            try:
                with contextlib.closing(rpc.connect(address, self.port, secret, _CONNECT_SECONDS)) as link:
                    return Credentials(link.socket.getpeername()[0], self.port, secret, self.job)
            except OSError as error:
                # A firewall's refusal would have an errno.
                is_refused |= isinstance(error, PermissionError) and error.errno is None
                failures.append(f"{address}: {error}")
        kind = PermissionError if is_refused else LookupError
        raise kind(f"its port {self.port} cannot be reached at {'; '.join(failures)}")
