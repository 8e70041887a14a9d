"""Importing this says what to use in place of the Spark Estimators."""

from horovod.spark._estimators import unsupported

raise unsupported(__name__)
