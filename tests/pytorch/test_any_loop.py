"""Any loop that is valid in plain PyTorch gives the same weights: seeded loops, made of random features."""

import contextlib
import copy
import dataclasses
import gc
import io
import os
import random
import resource

import torch
from reference import assert_matches_one_process, batches, fit, mlp
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import horovod.torch as hvd
from ranks import GLOO2, SHM2, SHM3, on_ranks

OPTIMIZERS = [
    lambda parameters: optim.SGD(parameters, 0.05, momentum=0.9, weight_decay=0.1, nesterov=True, foreach=True),
    lambda parameters: optim.AdamW(parameters, 0.01, eps=1e-3, weight_decay=0.5),
    lambda parameters: optim.RMSprop(parameters, 0.01, eps=1e-3),
    lambda parameters: optim.Adagrad(parameters, 0.05, initial_accumulator_value=0.1),
]
FEATURES = [
    "sum",
    "clip_norm",
    "clip_value",
    "rescale",
    "accumulate",
    "declared",
    "late",
    "two_optimizers",
    "closure",
    "reentrant",
    "non_reentrant",
    "frozen",
    "tied",
    "unused",
    "scheduler",
    "hooks",
    "sparse",
    "sparse_as_dense",
    "channels_last",
    "penalty",
    "by_hand",
    "resume",
    "keep_zeros",
    "model_zero_grad",
    "zero_after_step",
    "skip_step",
    "recipe",
    "class_map",
    "search",
    "no_sync",
    "pickled",
    "replaced",
    "resized",
    "swapped",
    "create_graph",
    "sharded",
]


@dataclasses.dataclass
class Plan:
    """A seed's choice of features. It shows in a failure's message."""

    seed: int
    features: set

    @classmethod
    def of(cls, seed):
        chance = random.Random(seed)
        return cls(seed, {feature for feature in FEATURES if chance.random() < 0.3})

    def __getattr__(self, feature):
        if feature not in FEATURES:
            raise AttributeError(feature)
        return feature in self.features


class Net(nn.Module):
    def __init__(self, plan):
        super().__init__()
        self.plan = plan
        self.convolution, self.table = nn.Conv2d(2, 4, 2), nn.Embedding(7, 4, sparse=plan.sparse)
        self.shared, self.twin, self.sometimes, self.never, self.head = (mlp(4, 6, 4) for _ in range(5))
        if plan.tied:
            self.twin[0].weight = self.shared[0].weight
        if plan.channels_last:
            self.to(memory_format=torch.channels_last)
        if plan.hooks:
            self.head[0].weight.register_hook(lambda gradient: gradient * 0.5)

    def forward(self, rows, step):
        hidden = self.convolution(torch.cat([rows, rows.sin()], 1).view(-1, 2, 2, 2)).flatten(1)
        hidden = hidden + self.table((rows[:, 0].abs() * 5).long() % 7)
        for block in (self.shared, self.twin, self.shared):
            if self.plan.reentrant and not (self.plan.penalty or self.plan.by_hand):
                hidden = checkpoint(block, hidden, use_reentrant=True)
            else:
                hidden = checkpoint(block, hidden, use_reentrant=False) if self.plan.non_reentrant else block(hidden)
        return self.head(self.sometimes(hidden) if not self.plan.unused or step % 3 == 1 else hidden)


class Training:
    def __init__(self, plan, wrap, batch):
        self.plan, self.batch, self.model = plan, batch, Net(plan)
        self.passes = 3 if plan.accumulate else 1
        chance = random.Random(plan.seed)
        self.dense = [each for name, each in self.model.named_parameters() if not name.startswith("table")]
        halves = [self.dense[::2], self.dense[1::2]] if plan.two_optimizers else [self.dense]
        plain = [*(chance.choice(OPTIMIZERS)(half) for half in halves), optim.SGD(self.model.table.parameters(), 0.05)]
        self.schedulers = [optim.lr_scheduler.StepLR(plain[0], 2, 0.5)] if plan.scheduler else []
        options = {
            "op": hvd.Sum if plan.sum else hvd.Average,
            "backward_passes_per_step": self.passes if plan.declared else 1,
            "wait_in_backward": not plan.late,
            "sparse_as_dense": plan.sparse_as_dense,
            "shard_state": plan.sharded,
        }
        self.optimizers = [wrap(optimizer, self.model, **options) for optimizer in plain]

    def no_sync(self):
        stack = contextlib.ExitStack()
        for optimizer in self.optimizers:
            stack.enter_context(getattr(optimizer, "no_sync", contextlib.nullcontext)())
        return stack

    def change_parameters(self):
        plan, table = self.plan, self.model.table
        if plan.swapped:
            torch.__future__.set_swap_module_params_on_conversion(True)
            self.model.head.load_state_dict(self.model.head.state_dict())
            torch.__future__.set_swap_module_params_on_conversion(False)
        if plan.resized and not plan.create_graph:  # an old graph would keep the old shape
            table.weight.grad, table.weight.data = None, table.weight.data.repeat(2, 1)
        if plan.replaced:
            table.weight = self.optimizers[-1].param_groups[0]["params"][0] = nn.Parameter(table.weight.detach() / 2)

    def loss(self, step, turn):
        rows = self.batch(10 * step + turn).requires_grad_(self.plan.penalty)
        losses = self.model(rows, step).square().sum(1)
        if self.plan.penalty:
            losses = losses + torch.autograd.grad(losses.sum(), rows, create_graph=True)[0].square().sum(1)
        return losses.sum() / 8 if self.plan.sum else losses.mean()

    def zero(self):
        for owner in [self.model] if self.plan.model_zero_grad else self.optimizers:
            owner.zero_grad(set_to_none=not self.plan.keep_zeros)

    def make_gradients(self, step):
        plan = self.plan
        if plan.search:  # passes that are not for training, more of them on some ranks than on others
            with self.no_sync():
                for _ in range(hvd.rank()):
                    self.model.head(self.batch(step)).sum().backward()
        if not plan.zero_after_step or plan.search:
            self.zero()
        self.model.twin.requires_grad_(not plan.frozen or step % 4 > 1)
        if plan.by_hand and step % 2:
            live = [each for each in self.model.parameters() if each.requires_grad]
            for each, gradient in zip(
                live, torch.autograd.grad(self.loss(step, 0), live, allow_unused=True), strict=True
            ):
                each.grad = gradient
            return
        passes = 2 if plan.accumulate and step % 3 == 2 else self.passes  # a leftover group
        has_graph = plan.create_graph and step == 1 and not (plan.reentrant or plan.sparse or plan.keep_zeros)
        for turn in range(passes):
            with self.no_sync() if plan.no_sync and turn < passes - 1 else contextlib.nullcontext():
                self.loss(step, turn).backward(create_graph=has_graph)
        edits = plan.clip_norm or plan.clip_value or plan.rescale
        if plan.recipe or (edits and (plan.late or (plan.declared and passes < self.passes))):
            for optimizer in self.optimizers:
                getattr(optimizer, "synchronize", lambda: None)()
        if plan.clip_norm:
            nn.utils.clip_grad_norm_(self.dense, 0.1)
        if plan.clip_value:
            nn.utils.clip_grad_value_(self.dense, 0.02)
        if plan.rescale:
            self.model.head[0].bias.grad = self.model.head[0].bias.grad.tanh()

    def step(self, step):
        first, *others = self.optimizers
        if self.plan.closure:
            first.step(lambda: self.make_gradients(step))
        else:
            self.make_gradients(step)
            if not (self.plan.skip_step and step == 3):
                first.step()
        for stepped in (*others, *self.schedulers):
            stepped.step()
        if self.plan.zero_after_step:
            self.zero()
        elif self.plan.class_map and step == 0 and hvd.rank() == 0 and not (self.plan.late or self.plan.declared):
            self.model.head(self.batch(step)).sum().backward()
        if step == 4:
            self.change_parameters()

    def parts(self):
        return [self.model, *self.optimizers, *self.schedulers]


def whole_state_of(part):
    if not getattr(part, "shard_state", False):
        return part.state_dict()
    part.consolidate_state_dict()
    return hvd.broadcast_object(part.state_dict() if hvd.rank() == 0 else None)


@on_ranks()
def test_generated_loops():
    count = int(os.environ.get("GENERATED_LOOPS", 12))
    first_seed = count * (os.environ["ROUNDEL_TRANSPORT"] == "gloo")
    for seed in range(first_seed, first_seed + count):
        plan = Plan.of(seed + 1000 * hvd.size())

        def loop(wrap, batch, plan=plan):
            training = Training(plan, wrap, batch)
            for step in range(7):
                training.step(step)
                if plan.pickled and step == 2 and not (plan.hooks or plan.scheduler or plan.keep_zeros or plan.sharded):
                    training = copy.deepcopy(training)
                if plan.resume and step == 3:
                    torch.save(list(map(whole_state_of, training.parts())), file := io.BytesIO())
                    training = Training(plan, wrap, batch)
                    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
                    for part, state in zip(training.parts(), saved, strict=True):
                        part.load_state_dict(state)
            return training.model

        try:
            assert_matches_one_process(loop, 1e-8)
        except Exception as error:
            raise AssertionError(plan) from error


@on_ranks(SHM2, SHM3, GLOO2)
def test_a_gan():
    def loop(wrap, batch):
        maker, critic = mlp(4, 8, 4), mlp(4, 8, 1)
        makers, critics = (wrap(optim.Adam(model.parameters(), 0.01), model) for model in (maker, critic))
        for step in range(4):
            critic.zero_grad()
            (critic(batch(step)) - 1).square().mean().backward()
            fake = maker(batch(step + 50))
            critic(fake.detach()).square().mean().backward()
            critics.step()
            maker.zero_grad()
            (critic(fake) - 1).square().mean().backward()
            makers.step()
        return nn.ModuleList([maker, critic])

    assert_matches_one_process(loop)


@on_ranks(SHM3, GLOO2)
def test_two_optimizers_that_take_turns_on_one_model():
    def loop(wrap, batch):
        model = mlp(4, 8, 8, 1)
        both = [wrap(make(model.parameters()), model) for make in OPTIMIZERS[:2]]
        for step in range(6):
            fit(model, both[step // 2 % 2], batch, [step])
        return model

    assert_matches_one_process(loop)


@on_ranks(SHM3, GLOO2)
def test_bfloat16_after_wrapping():
    def loop(wrap, batch):
        model = mlp(4, 8, 1)
        optimizer = wrap(optim.SGD(model.parameters(), 0.1), model)
        fit(model, optimizer, batch, range(2))
        return fit(model.bfloat16(), optimizer, lambda step: batch(step).bfloat16(), range(2, 5))

    assert_matches_one_process(loop, 0.02)


@on_ranks(SHM2, GLOO2)
def test_torch_compile():
    def loop(wrap, batch):
        model = mlp(4, 8, 8, 1)
        optimizer = wrap(optim.Adam(model.parameters(), 0.01), model)
        fit(torch.compile(model, backend="aot_eager"), optimizer, batch, range(2))

        @torch.compile(backend="aot_eager")
        def whole_step(rows):
            fit(model, optimizer, lambda _: rows, [0])
            return hvd.allreduce(rows.new_ones(1), op=hvd.Sum) + 1

        for step in range(2, 5):
            assert whole_step(batch(step)).item() == hvd.size() + 1
        return model

    assert_matches_one_process(loop)


@on_ranks(SHM2, GLOO2)
def test_forked_loader_workers():
    def loop(wrap, batch):
        model = mlp(4, 8, 1)
        optimizer = wrap(optim.SGD(model.parameters(), 0.1), model)
        data = [batch(step) for step in range(3)]
        for _ in range(2):
            for rows in torch.utils.data.DataLoader(data, None, num_workers=1, multiprocessing_context="fork"):
                fit(model, optimizer, lambda _, rows=rows: rows, [0])
        return model

    assert_matches_one_process(loop)


@on_ranks(SHM2, GLOO2)
def test_memory_stays_flat_and_holds_no_second_copy_of_the_gradients():
    def resident():
        with open("/proc/self/statm") as numbers:
            return int(numbers.read().split()[1]) * resource.getpagesize()

    def tensors():
        gc.collect()
        return [each for each in gc.get_objects() if type(each) is torch.Tensor and each.layout is torch.strided]

    def work(steps):
        for step in range(steps):
            fit(model, optimizer, batches([hvd.rank()]), [step])
            hvd.allreduce_async(torch.ones(1 + step % 7), name=f"never collected {steps} {step}")
        hvd.barrier()

    model = mlp(4, 300, 301, 1)
    optimizer = hvd.DistributedOptimizer(optim.SGD(model.parameters(), 0.01))
    work(100)
    count, before = len(tensors()), resident()
    work(500)
    assert len(tensors()) <= count + 5 and resident() - before < 2**23
    optimizer.zero_grad()
    assert not [each for each in tensors() if each.shape == (301, 300)]
