"""What a worker of horovodrun does before its script starts. `roundel.pth`, in site-packages, imports this module.

A Hugging Face script does not import horovod, so nothing else could make it shard. See [Note: Accelerate].
"""

import importlib

from horovod._import_hooks import after_import

after_import("accelerate", lambda: importlib.import_module("horovod.torch"))
