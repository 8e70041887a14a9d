"""Model.fit in a job whose workers come and go."""

from horovod.keras.elastic import *  # noqa: F403
from horovod.keras.elastic import __all__ as __all__
