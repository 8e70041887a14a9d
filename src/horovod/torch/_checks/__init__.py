"""Checks for mistakes that end a job, for which its ranks compare notes. Those of `_watch/` only warn.

They take named weights, an optimizer, and a function that returns the engine of the ranks that train together.
A library's adapter calls them around each step. _optimizer/checks.py is the adapter for DistributedOptimizer.
"""

from horovod.torch._checks import plain_optimizers
from horovod.torch._checks.nan import NanDetector
from horovod.torch._checks.plain_optimizers import has_made_distributed_optimizer
from horovod.torch._checks.steps import Advice, NamedWeights, StepChecks, learning_rates_of
