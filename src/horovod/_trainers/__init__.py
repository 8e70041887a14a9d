"""Recovery for the training loops of Hugging Face and Lightning. `_patches/` calls this from inside those loops."""

from horovod._trainers.huggingface import HuggingFace
from horovod._trainers.lightning import Lightning
from horovod._trainers.recovery import Recovery
