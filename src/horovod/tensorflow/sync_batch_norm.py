"""Batch normalization over the rows of all ranks."""

from horovod._keras.sync_batch_norm import SyncBatchNormalization

__all__ = ["SyncBatchNormalization"]
