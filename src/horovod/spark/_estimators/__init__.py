"""The core of the Spark Estimators. Each framework adds a function that trains a rank, and one that predicts."""

from horovod.spark._estimators.estimator import HorovodEstimator
from horovod.spark._estimators.model import HorovodModel, Predictor
from horovod.spark._estimators.run import Run
