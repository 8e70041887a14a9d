import torch
import torch.distributed as dist

import horovod.torch as hvd
from ranks import SHM2, on_ranks


@on_ranks(SHM2)
def test_the_default_group_makes_a_metric_cover_all_ranks():
    import torchmetrics

    hvd.init_process_group()
    values, mean, joined = torch.arange(5.0), torchmetrics.MeanMetric(), torchmetrics.CatMetric()
    for metric in (mean, joined):
        metric.update(values.tensor_split(2)[hvd.rank()])
    assert mean.compute() == 2 and joined.compute().tolist() == values.tolist()
    dist.destroy_process_group()
