"""Supervising a job whose hosts and workers come and go."""

from horovod.runner._driver.elastic.options import ElasticOptions, HostConnector
from horovod.runner._driver.elastic.supervisor import ElasticSupervisor
