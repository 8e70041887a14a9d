"""The type of hvd.Average, hvd.Sum and the other reductions, at the path that pickles use for it."""

from horovod._core import ReduceOp

__all__ = ["ReduceOp"]
