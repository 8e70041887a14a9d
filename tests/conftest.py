import pytest
from hypothesis import settings

import ranks

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def close_pools():
    yield
    for pool in ranks.pools.values():
        pool.close()
