"""Digests, by the CPU's method and by the GPU's, which also runs on CPU tensors."""

import math

import pytest
import torch

from horovod._core.diagnostics import digests


@pytest.fixture(params=["hash", "sums", pytest.param("cuda", marks=pytest.mark.gpu)])
def read(request, monkeypatch):
    monkeypatch.setattr(digests, "is_on_host", lambda _: request.param == "hash")
    monkeypatch.setattr(digests, "_BATCH_ELEMENTS", 16)

    def read(*tensors):
        result = digests.Digests([each.cuda() if request.param == "cuda" else each for each in tensors])
        if request.param == "cuda":
            torch.cuda.synchronize()
        assert result.have_arrived()
        return result

    return read


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64])
def test_any_flipped_bit_changes_the_digest_of_its_tensor_alone(read, dtype):
    tensors = [torch.randn(size, dtype=dtype) for size in (3, 2, 0, 4, 40)]
    before = read(*tensors).digests
    for at in (1, 4):
        for byte in range(tensors[at].nbytes):
            tensors[at].view(torch.uint8)[byte] ^= 1 << byte % 8
            assert [number for number, each in enumerate(read(*tensors).digests) if each != before[number]] == [at]
            tensors[at].view(torch.uint8)[byte] ^= 1 << byte % 8


def test_the_order_of_values_counts_and_the_layout_does_not(read):
    table = torch.randn(2, 16)
    assert read(table).digests == read(table.T.contiguous().T).digests
    assert read(table).digests not in (read(table.flip(0)).digests, read(table.flip(1)).digests)


def test_the_norms_show_nan_and_infinity(read):
    largest, nan, infinite = read(*(torch.full([9], each).half() for each in (65504, math.nan, -math.inf))).norms
    assert math.isfinite(largest) and math.isnan(nan) and math.isinf(infinite)
