"""A metric from UnpaddedSampler and average_metrics is that of one process."""

import math

import numpy as np
import pytest
import torch

import horovod.torch as hvd
from horovod.common.exceptions import ArgumentError, MismatchError
from ranks import GLOO2, SHM2, SHM3, on_ranks, run_script


@on_ranks(SHM2, SHM3, GLOO2)
def test_a_mean_over_any_number_of_rows_is_that_of_one_process():
    for count in (1, 2, 5, 6):
        rows = torch.arange(count, dtype=torch.float64).exp()
        sampler = hvd.UnpaddedSampler(rows)
        own = torch.tensor([row.item() for row in torch.utils.data.DataLoader(rows, sampler=sampler)], dtype=rows.dtype)
        assert len(sampler) == len(own)
        assert sorted(row for part in hvd.allgather_object(list(sampler)) for row in part) == list(range(count))
        mean = hvd.average_metrics(own.mean(), len(own))  # The mean of no rows is NaN.
        assert mean == pytest.approx(rows.mean().item(), rel=1e-14)
        assert hvd.allgather_object(mean) == [mean] * hvd.size()


@on_ranks(SHM2)
def test_dicts_of_metrics_and_weights():
    rank = hvd.rank()
    metrics = {"loss": torch.tensor([rank + 1.0], requires_grad=True), "recall": np.float32([0.5, math.inf][rank])}
    metrics = dict(reversed(metrics.items())) if rank else metrics
    averages = hvd.average_metrics(metrics, {"recall": 1 - rank, "loss": torch.tensor(1 + 2 * rank)})
    assert averages == {"loss": 1.75, "recall": 0.5}
    assert list(averages) == list(metrics)
    assert hvd.average_metrics({"count": 2**40 + rank, "hit": rank == 0}) == {"count": 2**40 + 0.5, "hit": 0.5}
    assert hvd.average_metrics({}) == {}
    assert math.isnan(hvd.average_metrics(1.0, 0))
    assert math.isnan(hvd.average_metrics([1.0, math.nan][rank]))


@on_ranks(SHM3)
def test_keys_that_differ_raise_on_every_rank():
    with pytest.raises(MismatchError, match=r"the keys \['a'\] on ranks 0, 2; the keys \['a', 'b'\] on rank 1"):
        hvd.average_metrics({"a": 1, "b": 2} if hvd.rank() == 1 else {"a": 1})
    with pytest.raises(MismatchError, match="one number on rank 0"):
        hvd.average_metrics({"a": 1} if hvd.rank() else 1)
    assert hvd.average_metrics(hvd.rank()) == 1


@on_ranks(SHM3)
def test_a_process_set():
    with pytest.raises(ArgumentError, match="not registered"):
        len(hvd.UnpaddedSampler(range(5), hvd.ProcessSet([0, 2])))
    pair = hvd.add_process_set([0, 2])
    sampler = hvd.UnpaddedSampler(range(5), pair)
    if pair.included():
        assert list(sampler) == [[0, 2, 4], [1, 3]][pair.rank()]
        assert hvd.average_metrics(hvd.rank(), len(sampler), process_set=pair) == 0.8
    else:
        with pytest.raises(ArgumentError, match="not in this process set"):
            list(sampler)
    hvd.remove_process_set(pair)


def test_a_script_that_has_only_torch_distributed(tmp_path):
    script = """
        import torch.distributed as dist

        dist.init_process_group("gloo")
        dist.all_gather_object = None  # It would load pickles that nothing has checked.
        assert hvd.average_metrics({(0, "a"): dist.get_rank(), 1: 2}) == {(0, "a"): 0.5, 1: 2}
        keys = [torch.tensor(7).numpy()[()] if dist.get_rank() else 7, frozenset("abcde")]
        assert hvd.average_metrics(dict.fromkeys(keys, dist.get_rank())) == dict.fromkeys(keys, 0.5)
        assert hvd.average_metrics(float("nan") if dist.get_rank() else 0.1, 1 - dist.get_rank()) == 0.1
        rows = torch.tensor([1.0, 2.0, 4.0, 8.0, 10.0], dtype=torch.float64)
        own = rows[list(hvd.UnpaddedSampler(rows))]
        print(len(own), "rows of", hvd.average_metrics({"mean": own.mean()}, len(own)), hvd.is_initialized())
        dist.destroy_process_group()
    """
    code, output = run_script(tmp_path, script)
    assert code == 0, output
    assert "3 rows of {'mean': 5.0} False" in output
    assert "2 rows of {'mean': 5.0} False" in output


@on_ranks(SHM2)
def test_bad_input():
    for arguments, message in [
        (["1"], "the value to be one real number, not a str"),
        ([{"a": torch.ones(2)}], r"the value of 'a' .* not a Tensor of shape \[2\]"),
        ([torch.tensor(1j)], "not a complex"),
        ([1, {"a": 1}], "the weight to be one real number, not a dict"),
        ([1, -1], "at least 0, not -1"),
        ([{"a": 1}, math.nan], "the weight of 'a' to be finite"),
        ([{"a": 1}, {"b": 1}], r"weights for \['b'\] and metrics for \['a'\]"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            hvd.average_metrics(*arguments)
    with pytest.raises(ArgumentError, match="with a length"):
        hvd.UnpaddedSampler(iter([]))
    with pytest.raises(ArgumentError, match=r"must be an hvd\.ProcessSet"):
        hvd.UnpaddedSampler([], 2)


def test_without_a_job(tmp_path):
    code, output = run_script(tmp_path, "hvd.average_metrics(1.0)", ranks=0)
    assert code == 1
    assert "Call hvd.init() or torch.distributed.init_process_group() first" in output
