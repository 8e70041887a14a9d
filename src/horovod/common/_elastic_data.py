"""A stored checkpoint may hold a pickle that names these classes by this path."""

from horovod._elastic import ElasticStream, PerRank

__all__ = ["ElasticStream", "PerRank"]
