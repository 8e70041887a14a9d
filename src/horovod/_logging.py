"""Sending Roundel's messages to standard error. Modules log through `logging.getLogger(__name__)`."""

from __future__ import annotations

import logging


def configure() -> None:
    """Give the "horovod" logger a handler, unless it has one."""
    logger = logging.getLogger("horovod")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("Roundel: %(message)s"))
        logger.addHandler(handler)
        logger.propagate = False
