"""The jobs of the GPU tests, and what those tests share."""

import contextlib
import inspect
from pathlib import Path

import torch

from ranks import Job, run_script

# Ranks that share a GPU are staged through the CPU by default. With several GPUs, asking for Gloo has that effect.
_STAGED = "auto" if torch.cuda.device_count() <= 1 else "gloo"
NCCL1, NCCL2, NCCL3 = (Job(size, "nccl", "always", device="cuda") for size in (1, 2, 3))
STAGED2, STAGED3 = (Job(size, _STAGED, "always", device="cuda") for size in (2, 3))
TWO_RANKS = (NCCL2, STAGED2)
THREE_RANKS = (NCCL3, STAGED3)

_PREAMBLE = f"""
sys.path[:0] = {[str(folder) for folder in Path(__file__).parents[:2]]}
import simgpu
from devices import keep_busy
from reference import fit, own_device
hvd.init()
device = own_device()
"""


def run_on(job, folder, body, *flags, **variables):
    """Like run_script(), for a script that starts after hvd.init(), with `device` as its rank's GPU."""
    variables |= {"ROUNDEL_TRANSPORT": job.transport, "TEST_DEVICE": job.device}
    return run_script(folder, _PREAMBLE + inspect.cleandoc(body), job.size, flags, timeout=120, **variables)


def keep_busy(milliseconds=10):
    """Hold up the current stream, so that a missing wait between streams shows as a wrong number."""
    torch.cuda._sleep(2_000_000 * milliseconds)  # clock cycles, at about 2 GHz


@contextlib.contextmanager
def host_waits_raise():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
