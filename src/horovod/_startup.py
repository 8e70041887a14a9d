"""What a worker of horovodrun does before its script starts. `roundel.pth`, in site-packages, imports this module.

A Hugging Face or Lightning script does not import horovod, so nothing else could make it shard. See [Note: Accelerate]
and [Note: Lightning's own strategies]. Nor does a torch.distributed script. See [Note: Watching a script].
"""

import functools
import importlib
import os
import sys

from horovod._import_hooks import after_import
from horovod._variables import ACCELERATE, LIGHTNING, SPARE

_LIBRARIES = {
    ACCELERATE: ["accelerate"],
    LIGHTNING: ["lightning.fabric", "lightning.pytorch", "lightning_fabric", "pytorch_lightning"],
}


def _import_unless_off(switch: str) -> None:
    from horovod._settings import SWITCH, read_variable  # Most workers never get here, and start faster without it.

    if read_variable(switch, SWITCH) is not False:
        importlib.import_module("horovod.torch")


def _prepare_groups() -> None:
    def set_interface(*_: object) -> None:
        importlib.import_module("horovod._gloo_interface").set_default()

    importlib.import_module("horovod._torch_private").on_group_changes(set_interface, _ignore, _ignore)
    importlib.import_module("horovod._watch").install()


def _ignore(*_: object) -> None:
    """Do nothing."""


def _become_a_spare(order: str) -> None:
    """See [Note: Spares]. After an error in a .pth file Python goes on to the script, which a spare must never do."""
    try:
        earlier_modules = set(sys.modules)
        from horovod._spare import hold_the_script

        hold_the_script(order, earlier_modules)
    except BaseException:
        os._exit(1)


for _switch, _names in _LIBRARIES.items():
    for _name in _names:
        after_import(_name, functools.partial(_import_unless_off, _switch))

# The script's first import of PyTorch may be the one inside _torch_private, which must then finish first.
after_import("horovod._torch_private", _prepare_groups)
after_import("torch", lambda: importlib.import_module("horovod._torch_private"))

if SPARE in os.environ:
    _become_a_spare(os.environ.pop(SPARE))
