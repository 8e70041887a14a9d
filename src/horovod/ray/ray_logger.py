"""Sending values from a worker to the `callbacks` of the call that it serves."""

from __future__ import annotations

import contextlib
import os
import warnings
from typing import Any

import cloudpickle

from horovod._control import Credentials, rpc
from horovod.runner._parcels import receive_parcels, send_parcels

__all__ = ["log"]


def log(info_dict: Any) -> None:
    """Have the driver call each callback with this value, and wait until it has."""
    credentials = Credentials.from_environment(os.environ)
    if credentials is None or "ROUNDEL_RAY" not in os.environ:
        warnings.warn("ray_logger.log() does nothing outside the workers of a Ray executor.", stacklevel=2)
        return
    with contextlib.closing(rpc.connect(credentials.host, credentials.port, credentials.secret)) as link:
        link.send({"type": "visit", "purpose": "log"})
        receive_parcels(link, 1)
        send_parcels(link, [cloudpickle.dumps(info_dict)])
        receive_parcels(link, 1)
