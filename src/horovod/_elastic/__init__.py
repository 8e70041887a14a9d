"""The elastic state, its reset loop and its checkpoints, for any framework."""

from horovod._elastic.data import ElasticStream, PerRank
from horovod._elastic.state import ObjectState, State, run_fn
from horovod._elastic.values import ValueContents
