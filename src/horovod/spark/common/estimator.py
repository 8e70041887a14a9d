"""The base classes of every framework's Estimator and Model."""

from horovod.spark._estimators import HorovodEstimator, HorovodModel

__all__ = ["HorovodEstimator", "HorovodModel"]
