"""Sharded optimizer state: each rank keeps and steps one share of it, and then broadcasts those weights."""

from horovod.torch._sharding.eligibility import is_known, nature_of
from horovod.torch._sharding.pieces import merge_shards
from horovod.torch._sharding.state import ShardedState, shadow_while_joined
from horovod.torch._sharding.stepper import ShardedStepper, shards_of
