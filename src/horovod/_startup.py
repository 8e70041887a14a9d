"""What a worker of horovodrun does before its script starts. `roundel.pth`, in site-packages, imports this module.

A Hugging Face or Lightning script does not import horovod, so nothing else could make it shard. See [Note: Accelerate]
and [Note: Lightning's own strategies]. Nor does a torch.distributed script. See [Note: Watching a script].
"""

import functools
import importlib

from horovod._import_hooks import after_import
from horovod._variables import ACCELERATE, LIGHTNING

_LIBRARIES = {
    ACCELERATE: ["accelerate"],
    LIGHTNING: ["lightning.fabric", "lightning.pytorch", "lightning_fabric", "pytorch_lightning"],
}


def _import_unless_off(switch: str) -> None:
    from horovod._settings import SWITCH, read_variable  # Most workers never get here, and start faster without it.

    if read_variable(switch, SWITCH) is not False:
        importlib.import_module("horovod.torch")


for _switch, _names in _LIBRARIES.items():
    for _name in _names:
        after_import(_name, functools.partial(_import_unless_off, _switch))

# The script's first import of PyTorch may be the one inside _torch_private, which must then finish first.
after_import("horovod._torch_private", lambda: importlib.import_module("horovod._watch").install())
after_import("torch", lambda: importlib.import_module("horovod._torch_private"))
