"""The part of the elastic API that is the same for every framework."""

from horovod._elastic import ObjectState, PerRank, State, run_fn

__all__ = ["ObjectState", "PerRank", "State", "run_fn"]
