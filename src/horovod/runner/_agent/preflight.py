"""The agent's side of the preflight: the checks that a remote host runs before any worker starts."""

from __future__ import annotations

import contextlib
import os

from horovod._control import rpc
from horovod._control.rpc import interface_problem, local_end
from horovod.runner._agent.protocol import PreflightRequest, PreflightResult

_PROBE_SECONDS = 4.0


def run_preflight(check: PreflightRequest) -> PreflightResult:
    """Check the paths and interfaces, and try to connect to the coordinator at each address.

    Each attempt includes the authenticated handshake. A plain connection would prove nothing, because a bridge on this
    host, such as Docker's, can have the same address as the launcher.
    """
    from concurrent.futures import ThreadPoolExecutor

    for path in check.paths:
        if not os.path.exists(path):
            fix = "copy it to the same path on every host, or use a shared folder"
            return PreflightResult(f"{path} does not exist there; {fix}", {}, {})
    if problem := interface_problem(check.interfaces):
        return PreflightResult(problem, {}, {})
    sources, errors = {}, {}

    def attempt(address: str) -> None:
        try:
            with contextlib.closing(rpc.connect(address, check.port, check.secret, _PROBE_SECONDS)) as link:
                sources[address] = local_end(link.socket)
        except OSError as error:
            errors[address] = error.strerror or str(error)

    with ThreadPoolExecutor(max(1, len(check.addresses))) as pool:
        list(pool.map(attempt, check.addresses))
    return PreflightResult("", sources, errors)
