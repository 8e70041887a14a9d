"""The one place that says which accelerator Roundel uses. Code outside this folder goes through these names."""

import torch

ACCELERATOR = "cuda"  # as in torch.device(ACCELERATOR)
accelerator = torch.cuda
