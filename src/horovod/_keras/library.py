"""Which Keras is in use, and what it runs on."""

from __future__ import annotations

import functools
import os
from typing import Any

from horovod._core import is_initialized
from horovod._extras import require
from horovod._keras.backends import Backend, backend_named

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


def _keep_auto_jit_off() -> None:
    """Keras 3 resolves jit_compile="auto" to XLA when TensorFlow sees a GPU, and XLA cannot call the engine."""
    resolve = keras.Model._resolve_auto_jit_compile

    @functools.wraps(resolve)
    def resolve_for_job(model: Any) -> bool:
        is_trained_in_job = is_initialized() and getattr(model, "optimizer", None) is not None
        return not is_trained_in_job and resolve(model)

    keras.Model._resolve_auto_jit_compile = resolve_for_job


if keras.backend.backend() == "tensorflow" and hasattr(keras.Model, "_resolve_auto_jit_compile"):
    _keep_auto_jit_off()
