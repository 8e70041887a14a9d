"""A worker of the elastic test jobs. It suffers the faults in plan.json, and trains until they are over."""

import contextlib
import faulthandler
import gc
import json
import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

import horovod.torch as hvd
from horovod._core.runtime.process_set_table import ProcessSetTable
from horovod.torch.elastic.state import StateHandler, get_handler_registry, set_handler_registry

SAMPLES, BATCH_SIZE, PASSES = 53, 3, 2
DATA = torch.randn(SAMPLES, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def build(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))).double()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 17)


def loss_of(model, rows):
    """Its gradients are sums of whole numbers, so no order of adding them can change a bit."""
    marks = (DATA[rows] * 1000).round().sum(0)
    return sum((each * (each.detach() * 1e3).sin().sign() * marks).sum() for each in model.parameters())


class Loss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, rows):
        return loss_of(self.model, rows)


def summing_ddp(model):
    def add_up(group, bucket):
        return group.allreduce(bucket.buffer()).get_future().then(lambda future: future.value()[0])

    wrapped = nn.parallel.DistributedDataParallel(Loss(model), bucket_cap_mb=1e-4, gradient_as_bucket_view=True)
    wrapped.register_comm_hook(torch.distributed.group.WORLD, add_up)
    return wrapped


class Faults:
    """Each happens once, in its turn: on its `rank`, `at` its point, from its `step` on, in a job of its `size`."""

    def __init__(self, faults):
        self.faults, self.step = faults, 0  # steps since the last reset

    def upcoming(self):
        return next((at for at in range(len(self.faults)) if not Path(f"fault-{at}").exists()), None)

    def reach(self, point):
        if (number := self.upcoming()) is None:
            return
        fault = self.faults[number]
        is_here = (point, hvd.rank(), hvd.size()) == (fault["at"], fault["rank"], fault.get("size", hvd.size()))
        if is_here and self.step >= fault.get("step", 0):
            Path(f"fault-{number}").touch()
            if "hosts" not in fault:
                os.kill(os.getpid(), signal.SIGKILL)
            Path("hosts.new").write_text("".join(f"{host}:1\n" for host in fault["hosts"]))
            Path("hosts.new").replace("hosts")


class Tripwire(StateHandler):
    """Sits between the optimizer and the sampler, so that a commit or a sync can stop half-way."""

    def save(self):
        self.value.reach("commit")

    def restore(self):
        """The faults go on from where they were."""

    def sync(self):
        self.value.reach("sync")


def note(event, **facts):
    with Path("journal").open("a") as journal:
        journal.write(json.dumps({"event": event, "pid": os.getpid(), **facts}) + "\n")


def main():
    plan = json.loads(Path("plan.json").read_text())
    faults = Faults(plan["faults"])
    faulthandler.register(signal.SIGUSR1)
    note("started")
    # A quick replacement could otherwise arrive before the survivors have trained without it.
    if plan.get("dips_to") and Path("fault-0").exists():
        while not Path(f"stepped-at-{plan['dips_to']}").exists():
            time.sleep(0.02)
    wrapping = plan.get("ddp")  # "once" or "inside", in place of a DistributedOptimizer
    hvd.init_process_group() if wrapping else hvd.init()
    connect = ProcessSetTable.connect
    ProcessSetTable.connect = lambda *arguments: (faults.reach("renew"), connect(*arguments))
    pair = hvd.add_process_set([0, 1]) if plan.get("has_pair") else None

    set_handler_registry([(Faults, Tripwire), *get_handler_registry()])

    model, optimizer, schedule = build(seed=hvd.rank())
    options = {"op": hvd.Sum, "backward_passes_per_step": PASSES, "shard_state": plan.get("is_sharded", False)}
    if not wrapping:
        hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)
    made_once = summing_ddp(model) if wrapping == "once" else Loss(model)
    model[0].weight.register_hook(lambda _: faults.reach(f"backward {len(group)}"))
    sampler = hvd.elastic.ElasticSampler(DATA)
    loader = torch.utils.data.DataLoader(range(SAMPLES), BATCH_SIZE, sampler=sampler, num_workers=plan["loaders"])
    parts = {"faults": faults, "sampler": sampler, "schedule": schedule}
    state = hvd.elastic.TorchState(model, optimizer, **parts, epoch=0, log="", size=hvd.size())
    group = []

    def on_reset():
        note("reset")
        faults.reach("callback")
        state.size = hvd.size()

    def step():
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        rows = hvd.allgather(torch.cat(group)).tolist()
        state.log += json.dumps({"epoch": state.epoch, "size": hvd.size(), "rows": rows}) + "\n"
        if pair is not None and pair.included():
            assert hvd.allreduce(torch.tensor(1 + hvd.rank()), op=hvd.Sum, process_set=pair) == 3
        group.clear()
        Path(f"stepped-at-{hvd.size()}").touch()
        faults.step += 1
        faults.reach("step")
        time.sleep(0.02)  # leaves the cores to workers that are starting

    def is_over():
        hosts = sorted(hvd.allgather_object(os.environ["HOROVOD_HOSTNAME"]))
        is_settled = hosts == sorted(line.split(":")[0] for line in Path("hosts").read_text().split())
        number = faults.upcoming()
        are_faults_over = number is None or faults.faults[number]["at"] == "return"
        return hvd.broadcast_object(is_settled and are_faults_over and not Path("hold").exists())

    @hvd.elastic.run
    def train(state):
        try:
            run_epochs()
        finally:
            faults.step = 0

    def run_epochs():
        assert state.size == hvd.size(), "the reset callback's work was lost"
        group.clear()
        gc.collect()  # a batch from a loader's worker holds a descriptor, and the last error may hold the batch
        note("synced", rank=hvd.rank(), size=hvd.size(), descriptors=len(os.listdir("/proc/self/fd")))
        loss = summing_ddp(model) if wrapping == "inside" else made_once
        while True:
            sampler.set_epoch(state.epoch)
            for number, rows in enumerate(loader):
                group.append(rows)
                is_last = len(group) == PASSES or number + 1 == len(loader)
                with loss.no_sync() if wrapping and not is_last else contextlib.nullcontext():
                    loss(rows).backward()
                sampler.record_batch(number, BATCH_SIZE)
                if is_last:
                    step()
                state.commit() if plan["commits"] else state.check_host_updates()
            if is_over():
                return faults.reach("return")
            state.epoch += 1

    state.register_reset_callbacks([on_reset])
    gc.freeze()  # keeps those collections short
    train(state)
    torch.save({"log": state.log, "model": model.state_dict()}, f"result-{hvd.rank()}.pt")


if __name__ == "__main__":
    main()
