"""A pair of ranks for each Keras, shared by the TensorFlow and Keras tests."""

import os
from typing import NamedTuple

import pytest

IS_RANK = "HOROVOD_RANK" in os.environ  # the frameworks are slow to import, and only the ranks need them


class KerasJob(NamedTuple):
    flavor: str
    size: int = 2
    transport: str = "auto"
    overlap: str = "never"
    hosts: str = ""
    device: str = "cpu"

    def __str__(self):
        return self.flavor

    @property
    def variables(self):
        return {
            "KERAS_BACKEND": "tensorflow" if self.flavor == "keras2" else self.flavor,
            "TF_USE_LEGACY_KERAS": str(int(self.flavor == "keras2")),
            "TF_NUM_INTEROP_THREADS": "1",  # so that collectives in the wrong order would deadlock
            "OMP_NUM_THREADS": "1",
        }


TENSORFLOW, TORCH, JAX, KERAS2 = EVERY_KERAS = tuple(map(KerasJob, ["tensorflow", "torch", "jax", "keras2"]))


@pytest.fixture
def keras_environment(job, monkeypatch):
    for name, value in job.variables.items():
        monkeypatch.setenv(name, value)
