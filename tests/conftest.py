import os
import re
import signal

import pytest
from hypothesis import settings

import ranks
import simgpu

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Under nohup or in a shell's background these signals are ignored, and every job that a test starts would inherit that.
# With a handler that does nothing, this process still ignores them, and the jobs do not.
for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT:
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda number, frame: None)

# `make test` runs what is under these paths and not marked `slow`. `make test-rest` runs all else.
QUICK = ("tests/pytorch/", "tests/control/", "tests/core/engine/", "tests/test_docs.py", "tests/test_tutorial.py")
# With REQUIRE_PACKAGES set, as in CI, a test may be skipped only for what no installation can provide.
UNAVOIDABLE = re.compile(r"GPU|CUDA|PyTorch|kernel|too old|FSDP2|only the back end")


def pytest_addoption(parser):
    parser.addoption("--part", choices=["quick", "rest"], help="run the tests of `make test`, or all the others")


def pytest_collection_modifyitems(config, items):
    def part_of(item):
        return "quick" if item.nodeid.startswith(QUICK) and not item.get_closest_marker("slow") else "rest"

    if part := config.getoption("--part"):
        config.hook.pytest_deselected(items=[item for item in items if part_of(item) != part])
        items[:] = [item for item in items if part_of(item) == part]


def fail_if_skipped_for_a_package(report):
    if report.skipped and os.environ.get("REQUIRE_PACKAGES") and not UNAVOIDABLE.search(reason := report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"REQUIRE_PACKAGES is set, and this test was {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_skipped_for_a_package((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_skipped_for_a_package((yield))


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
