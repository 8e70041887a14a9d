"""Sending values from a worker to the `callbacks` of the call that it serves."""

from __future__ import annotations

import contextlib
import os
import warnings
from typing import Any

import cloudpickle

from horovod import _variables
from horovod._control import Credentials, rpc

__all__ = ["log"]


def log(info_dict: Any) -> None:
    """Have the driver call each callback with this value, and wait until it has."""
    credentials = Credentials.from_environment(os.environ)
    if credentials is None or _variables.RAY not in os.environ:
        warnings.warn("ray_logger.log() does nothing outside the workers of a Ray executor.", stacklevel=2)
        return
    with contextlib.closing(
        rpc.open_handoff(credentials.host, credentials.port, credentials.secret, "log", {})
    ) as link:
        link.receive_blob()
        link.send_blob(cloudpickle.dumps(info_dict))
        link.receive_blob()
