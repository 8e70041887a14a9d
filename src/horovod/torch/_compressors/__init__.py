"""The compressors that remember what they have not sent yet: PowerSGD, and 8-bit and 4-bit gradients."""

from horovod.torch._compressors.error_feedback import ErrorFeedback
from horovod.torch._compressors.powersgd import PowerSGD
from horovod.torch._compressors.quantized import Int4, Int8
