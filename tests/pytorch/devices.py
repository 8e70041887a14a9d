"""The jobs of the GPU tests. Most of those tests also run on the CPU, so that CI checks the tests themselves."""

import torch

from ranks import GLOO2, SHM3, Job

# Ranks that share a GPU are staged through the CPU by default. With several GPUs, asking for Gloo has that effect.
_STAGED = "auto" if torch.cuda.device_count() <= 1 else "gloo"
NCCL1, NCCL2, NCCL3 = (Job(size, "nccl", "always", device="cuda") for size in (1, 2, 3))
STAGED2, STAGED3 = (Job(size, _STAGED, "always", device="cuda") for size in (2, 3))
ON_GPU = (NCCL2, STAGED2)
TWO_RANKS = (GLOO2, NCCL2, STAGED2)
THREE_RANKS = (SHM3, NCCL3, STAGED3)


def keep_busy(device, milliseconds=10):
    """Hold up the current stream, so that a missing wait between streams shows as a wrong number."""
    if device.type == "cuda":
        torch.cuda._sleep(2_000_000 * milliseconds)  # clock cycles, at about 2 GHz
