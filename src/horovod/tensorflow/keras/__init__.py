"""horovod.keras at its other path: `import horovod.tensorflow.keras as hvd`."""

import horovod.tensorflow.keras.callbacks
import horovod.tensorflow.keras.elastic  # noqa: F401
from horovod.keras import *  # noqa: F403
from horovod.keras import __all__ as __all__
