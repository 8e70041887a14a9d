"""Callbacks for Model.fit."""

from horovod._keras.callbacks import *  # noqa: F403
from horovod._keras.callbacks import __all__ as __all__
