"""The checks for a script that uses DDP or FSDP2. They only send samples to the coordinator. See [Note: Checks]."""

from __future__ import annotations

import collections
import contextlib
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from horovod._control import grouped
from horovod._control.health import mistakes
from horovod._core import Digests, SampleSender, SampleSeries, hash_repr, is_capturing, is_check_due, is_readable, timer
from horovod._watch import calls, models
from horovod._watch.models import ParallelWeight
from horovod._watch.settings import settings_of

_CHECK_PERIOD = 199
_SLICE_BYTES, _SLICE_TENSORS, _MOST_SLICES = 2**25, 100, 20
_SAMPLED_GRADIENTS = 16
_UNWRAPPED_STEPS = 200

_WEIGHTS_FIX = (
    "Run the forward pass through the DistributedDataParallel model, and not through its `module`. Load a checkpoint "
    "before wrapping the model, or on every rank. Otherwise look for code that changes the weights or the optimizer on "
    "some ranks only."
)
_SETTINGS_FIX = (
    "Step the scheduler on every rank, and give one that follows a metric the same value everywhere, as from "
    "dist.all_reduce(). Load the optimizer's state on every rank."
)
_SAMPLER_FIX = (
    "Give each rank its own part of the data, with DataLoader(dataset, sampler=DistributedSampler(dataset)), a shard "
    "of the dataset, or a seed of its own."
)
_UNWRAPPED_FIX = "Wrap the model: model = torch.nn.parallel.DistributedDataParallel(model), or call fully_shard(model)."

# For each generation, how many optimizers have had the same weights. That tells them apart alike on every rank.
_serials: weakref.WeakKeyDictionary[SampleSender, collections.Counter[int]] = weakref.WeakKeyDictionary()


class GradientHook:
    """A hook on a tensor that only reads its gradient."""

    __torch_unserializable__ = True  # Otherwise pickling the parameter would warn.

    def __init__(self, digests: list[Digests]) -> None:
        self._digests = digests

    def __call__(self, gradient: torch.Tensor | None) -> None:
        if torch.compiler.is_compiling() or gradient is None or is_capturing():
            return
        with contextlib.suppress(RuntimeError):  # A batch of gradients, as under vmap, cannot be read.
            if is_readable(local := models.local_part(gradient)):
                self._digests.append(Digests([local]))


class OptimizerChecks:
    """One optimizer's checks in one generation. It holds no reference to the optimizer."""

    def __init__(self, samples: SampleSender) -> None:
        self.samples = samples
        self.steps = self._checks = 0
        self._series: dict[int, str] = {}  # by the hash of some ranks and the names of their weights
        self._infinite_at_first: set[str] = set()
        self._gradients: dict[str, tuple[int, list[Digests]]] = {}  # in this step, by series, with its number of ranks
        self._hooks: list[Any] = []
        weakref.finalize(self, _remove_hooks, self._hooks).atexit = False  # The optimizer may never step again.

    def before_step(self, optimizer: Any) -> None:
        """The weights are read here, since ZeRO and the like may leave them unequal until after a step."""
        if self.samples.waiting:
            self.samples.send_arrived()
        self.steps += 1
        if is_check_due(self.steps, _CHECK_PERIOD):
            self._checks += 1
            weights = _weights_of(optimizer)
            self._send_weights(weights)
            self._send_settings(optimizer, weights)

    def after_step(self, optimizer: Any) -> None:
        _remove_hooks(self._hooks)
        while self._gradients:
            series, (size, digests) = self._gradients.popitem()
            if digests:
                self.samples.send_gradients(digests, series, size, (self.steps, self.steps), _SAMPLER_FIX)
        if SampleSeries.samples_gradients_at(self.steps + 1):
            self._sample_next_gradients(optimizer)

    def _next_slice(self, weights: list[ParallelWeight]) -> list[ParallelWeight]:
        """A DTensor gives the size of its whole, so every rank makes the same slices."""
        total = sum(weight.weight.numel() * weight.weight.itemsize for weight in weights)
        count = min(_MOST_SLICES, max(math.ceil(total / _SLICE_BYTES), math.ceil(len(weights) / _SLICE_TENSORS)))
        return weights if self._checks == 1 else weights[self._checks % count :: count]

    def _send_weights(self, weights: list[ParallelWeight]) -> None:
        by_replicas = grouped((weight.replicas if weight.is_in_step else (), weight) for weight in weights)
        for replicas, members in by_replicas.items():
            parts = {weight.name: models.local_part(weight.weight) for weight in self._next_slice(members)}
            tensors = {name: part for name, part in parts.items() if is_readable(part)}
            series = self._name_series(replicas, members) if len(replicas) > 1 else None
            self._send_digests(list(tensors), Digests(list(tensors.values())), series, len(replicas))

    def _send_settings(self, optimizer: Any, weights: list[ParallelWeight]) -> None:
        settings, steps = settings_of(optimizer, has_local_state=True), (self.steps, self.steps)
        for ranks, members in grouped((weight.ranks, weight) for weight in weights if weight.is_in_step).items():
            self.samples.send_settings(settings, self._name_series(ranks, members), len(ranks), steps, _SETTINGS_FIX)

    def _send_digests(self, names: list[str], digests: Digests, series: str | None, size: int) -> None:
        steps, is_first = (self.steps, self.steps), self._checks == 1

        def send() -> None:
            norms = dict(zip(names, digests.norms, strict=True))
            is_reported = self.samples.report_non_finite(norms, self._infinite_at_first, is_first, steps)
            if series is not None and not is_reported:
                values = dict(zip(names, digests.digests, strict=True))
                self.samples.send(mistakes.REPLICAS, series, size, steps, values, _WEIGHTS_FIX)

        self.samples.when_arrived([digests], send)

    def _sample_next_gradients(self, optimizer: Any) -> None:
        weights = [weight for weight in _weights_of(optimizer) if weight.is_in_step and len(weight.ranks) > 1]
        for ranks, members in grouped((weight.ranks, weight) for weight in weights).items():
            digests: list[Digests] = []
            self._gradients[self._name_series(ranks, members)] = len(ranks), digests
            for weight in members[:: math.ceil(len(members) / _SAMPLED_GRADIENTS)]:
                if weight.in_backward.requires_grad:
                    self._hooks.append(weight.in_backward.register_hook(GradientHook(digests)))

    def _name_series(self, ranks: tuple[int, ...], weights: Sequence[ParallelWeight]) -> str:
        """Optimizers that have other weights on each rank get other names, and so are never compared."""
        key = hash_repr((ranks, [weight.name for weight in weights]))
        if key not in self._series:
            serials = _serials.setdefault(self.samples, collections.Counter())
            serials[key] += 1
            self._series[key] = f"{key:x}/{serials[key]}"
        return self._series[key]


class UnwrappedCheck:
    """Finds a script whose ranks each train alone. All ranks must report that, or the coordinator says nothing."""

    def __init__(self) -> None:
        self._bytes_at_start = timer.bytes

    def after_step(self, optimizer: Any, samples: SampleSender, steps: int) -> None:
        if steps != _UNWRAPPED_STEPS or models.is_any_wrapped() or calls.GroupCalls.has_sent_messages:
            return
        if not dist.is_initialized() or (type(dist.group.WORLD) is dist.ProcessGroup and not calls.HAS_HOOKS):
            return  # Its calls cannot be seen.
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        # Any other way to train together moves at least the model's size, and a logged loss far less.
        is_plain = all(map(is_readable, weights))
        if is_plain and timer.bytes - self._bytes_at_start < sum(weight.nbytes for weight in weights):
            samples.send(mistakes.UNREDUCED, "torch", dist.get_world_size(), (steps, steps), {}, _UNWRAPPED_FIX)


def _remove_hooks(handles: list[Any]) -> None:
    while handles:
        handles.pop().remove()


def _weights_of(optimizer: Any) -> list[ParallelWeight]:
    own = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    found = [weight for weight in models.parallel_weights() if id(weight.weight) in own]
    if hasattr(optimizer, "averager"):  # PyTorch's PostLocalSGDOptimizer
        found = [weight._replace(replicas=()) for weight in found]
    return sorted(found, key=lambda weight: weight.name)
