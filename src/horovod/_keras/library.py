"""Which Keras is in use, and what it runs on."""

from __future__ import annotations

import os
from typing import Any

from horovod._extras import require
from horovod._keras.backends import Backend, backend_named
from horovod._patches.keras import keep_auto_jit_off

_IS_KERAS_2 = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")  # as TensorFlow decides for tf.keras
try:
    keras: Any = require("tf_keras" if _IS_KERAS_2 else "keras", extra="keras")
except ModuleNotFoundError as error:
    if error.name != "tensorflow":
        raise
    raise ModuleNotFoundError(
        "Keras is set to run on TensorFlow, which is not installed. Set KERAS_BACKEND=torch, or in a clone of "
        'Roundel run: pip install ".[tensorflow]"',
        name=error.name,
    ) from None


def backend() -> Backend:
    return backend_named(keras.backend.backend())


if keras.backend.backend() == "tensorflow" and hasattr(keras.Model, "_resolve_auto_jit_compile"):
    keep_auto_jit_off(keras)
