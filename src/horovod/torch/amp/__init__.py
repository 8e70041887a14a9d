"""Apex's mixed-precision API, on PyTorch's own machinery: `from horovod.torch import amp`."""

from horovod.torch.amp._api import (
    convert_syncbn_model,
    initialize,
    load_state_dict,
    master_params,
    scale_loss,
    state_dict,
)
from horovod.torch.amp._casts import (
    _forward,  # noqa: F401
    disable_casts,
    float_function,
    half_function,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
)

__all__ = [
    "convert_syncbn_model",
    "disable_casts",
    "float_function",
    "half_function",
    "initialize",
    "load_state_dict",
    "master_params",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "scale_loss",
    "state_dict",
]
