import pytest
from hypothesis import settings

import ranks
import simgpu

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpu"):
        skip_unless_gpus_suffice(**marker.kwargs)


def skip_unless_gpus_suffice(count=1, simulated=False, needs_real=None):
    """Takes the arguments of the `gpu` marker."""
    import torch

    if simulated and not simgpu.is_active():
        pytest.skip("needs simulated GPUs, as under `make test-simgpu`")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if needs_real and simgpu.is_active():
        pytest.skip(f"needs {needs_real}, which the simulated GPUs lack")
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On simulated GPUs, a test fails if any process makes an unordered access while it runs."""
    if not simgpu.is_active():
        return (yield)
    known = simgpu.race_log().read_text()
    try:
        return (yield)
    finally:
        if races := simgpu.race_log().read_text().removeprefix(known):
            pytest.fail(f"Unordered accesses to GPU memory:\n{races}")


@pytest.fixture(scope="session", autouse=True)
def close_pools():
    yield
    for pool in ranks.pools.values():
        pool.close()
