"""The job that wrote the folders beside it, on two ranks with the arguments `whole 4` and `sharded 4`.

Those have format 1, from commit f69800a. All its sums are exact, so every machine gets the same bits.
"""

import fractions
import random
import sys
from pathlib import Path

import torch

import horovod.torch as hvd

hvd.init()
model = torch.nn.ParameterList(torch.zeros(6, 2, dtype=torch.float64) for _ in range(4))
optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), shard_state=sys.argv[1] == "sharded")
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
sampler = hvd.elastic.ElasticSampler(range(16))
torch.manual_seed(hvd.rank())
random.seed(hvd.rank())


@hvd.elastic.run
def train(state):
    print("starts at step", state.step)
    for number, row in enumerate(sampler.remaining_indices[hvd.rank() :: 2]):
        optimizer.zero_grad()
        sum((weight * (torch.randint(9, (6, 2)) + random.randrange(9) + row)).sum() for weight in model).backward()
        optimizer.step()
        schedule.step()
        sampler.record_batch(number, 1)
        state.step, state.third, state.own = state.step + 1, state.third + fractions.Fraction(1, 3), state.own + row
        state.commit()
        if state.step == int(sys.argv[2]):
            return


values = {"step": 0, "third": 0, "own": hvd.elastic.PerRank(0)}
state = hvd.elastic.TorchState(model, optimizer, schedule=schedule, sampler=sampler, **values)
train(state)
Path(f"result-{hvd.rank()}").write_text(repr(([weight.tolist() for weight in model], state.third, state.own)))
