"""One rank's training loop for the PyTorch Estimator."""

from __future__ import annotations

import collections
import copy
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import cloudpickle
import torch

import horovod.torch as hvd
from horovod._core import ACCELERATOR, accelerator
from horovod._errors import ArgumentError
from horovod.spark._estimators import Run
from horovod.spark._tables import Batch
from horovod.spark.torch._objective import Objective, one_for_each, optimizer_for, scale_learning_rate

_FORMAT = 1


def train(run: Run) -> bytes | None:
    hvd.init()
    params, model = run.params, run.params.model
    if params.random_seed is not None:
        torch.manual_seed(params.random_seed + hvd.rank())
    optimizer = optimizer_for(model, params.optimizer)
    if hvd.rank() == 0:
        _resume(run, model, optimizer)
    if (gpu := run.gpu(hvd.local_rank(), accelerator.device_count())) is not None:
        accelerator.set_device(gpu)
        _move(model, optimizer, ACCELERATOR)
    # A copy is trained, so that the model and the optimizer that go back to the driver are not distributed ones.
    model, distributed = copy.deepcopy((model, optimizer))
    trainer = _Trainer(run, model, distributed)
    training, validation = run.shards(hvd.rank(), hvd.size())
    history = []
    for epoch in range(params.epochs):
        history.append({"epoch": epoch, "train": trainer.train(training.epoch(epoch))})
        hvd.broadcast_parameters(model.named_buffers(), root_rank=0)  # All ranks validate the model that is saved.
        if validation:
            history[-1]["validation"] = trainer.validate(validation.epoch(0))
        if hvd.rank() == 0:
            torch.save({"format": _FORMAT, "model": model.state_dict(), "optimizer": trainer.state()}, run.checkpoint())
            run.upload()
            if params.verbose:
                print(history[-1], flush=True)
    if hvd.rank():
        return None
    params.model.load_state_dict(model.state_dict())
    optimizer.load_state_dict(trainer.state())
    _move(params.model.eval(), optimizer, "cpu")
    kept = {name: getattr(params, name) for name in ("model", "input_shapes", "loss", "loss_constructors")}
    return cloudpickle.dumps(kept | {"optimizer": optimizer, "history": history})


def _move(model: torch.nn.Module, optimizer: torch.optim.Optimizer, device: str) -> None:
    model.to(device)
    optimizer.load_state_dict(optimizer.state_dict())  # Loading moves the state to its parameters' device.


def _resume(run: Run, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    if (path := run.download_checkpoint()) is None:
        return
    try:
        saved = torch.load(path, "cpu", weights_only=True)
        if saved.get("format", _FORMAT) != _FORMAT:  # Horovod's checkpoints have the same entries, without a format.
            raise ValueError("a later Roundel wrote it")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    except Exception as error:
        folder = run.store.get_checkpoint_path(run.run_id)
        raise ArgumentError(
            f"The checkpoint in {folder} cannot be resumed, so choose another run_id: {error}"
        ) from None


class _Trainer:
    def __init__(self, run: Run, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._params, self._model, self._objective = (params := run.params), model, Objective(run.params)
        self._objective.prepare(model)
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)
        scale_learning_rate(optimizer.param_groups, hvd.size())
        compression, self._passes = params.gradient_compression or hvd.Compression.none, params.backward_passes_per_step
        self._optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), compression, self._passes)
        self._has_gradients = False  # A backward pass has run since the last step.
        optimizer.register_step_post_hook(lambda *_: setattr(self, "_has_gradients", False))
        self._metrics = [one_for_each(group, params.label_cols, "metrics") for group in params.metrics]

    def state(self) -> dict[str, Any]:
        """Return the optimizer's state with the learning rate of one rank, so that any number can resume from it."""
        state = self._optimizer.state_dict()
        scale_learning_rate(state["param_groups"], 1 / hvd.size())
        return state

    def train(self, batches: Iterator[Batch]) -> dict[str, Any]:
        self._model.train()
        totals = collections.Counter[str]()
        for index, batch in enumerate(batches):
            inputs, labels, weights = self._objective.tensors_of(batch, self._model)
            outputs, loss = self._train_minibatch(index, inputs, labels, weights)
            self._add(totals, loss, *self._objective.align(outputs, labels))
        if self._has_gradients:
            self._optimizer.step()
        return self._means(totals)

    def _train_minibatch(self, index: int, inputs: Any, labels: Any, weights: Any) -> tuple[Any, Any]:
        model, optimizer, align = self._model, self._optimizer, self._objective.align
        if custom := self._params.train_minibatch_fn:
            is_older_form = len(inspect.signature(custom).parameters) == 7
            position = () if is_older_form else (self._passes, index)
            return custom(model, optimizer, align, self._loss, inputs, labels, weights, *position)
        if index % self._passes == 0:
            optimizer.zero_grad()
        outputs, labels = align(model(*inputs), labels)
        loss = self._loss(outputs, labels, weights)
        (loss / self._passes).backward()
        if (index + 1) % self._passes == 0:
            optimizer.step()
        return outputs, loss

    @torch.no_grad()
    def validate(self, batches: Iterator[Batch]) -> dict[str, Any]:
        self._model.eval()
        totals = collections.Counter[str]()
        for batch in batches:
            inputs, labels, weights = self._objective.tensors_of(batch, self._model)
            outputs, labels = self._objective.align(self._model(*inputs), labels)
            self._add(totals, self._objective.loss(outputs, labels, weights), outputs, labels)
        return self._means(totals)

    def _loss(self, *arguments: Any) -> Any:
        loss = self._objective.loss(*arguments)
        if loss.requires_grad:
            loss.register_hook(lambda _: setattr(self, "_has_gradients", True))
        return loss

    @torch.no_grad()
    def _add(self, totals: dict[str, Any], loss: Any, outputs: Sequence[Any], labels: Sequence[Any]) -> None:
        rows = len(labels[0])
        totals["rows"] += rows
        totals["loss"] += loss.detach().double() * rows
        for number, group in enumerate(self._metrics):
            for metric, name, output, label in zip(group, self._params.label_cols, outputs, labels, strict=False):
                totals[f"group_{number}_{name}"] += torch.as_tensor(metric(output, label)).double() * rows

    def _means(self, totals: dict[str, Any]) -> dict[str, Any]:
        rows = totals.pop("rows")
        means = hvd.average_metrics({name: float(total) / rows for name, total in totals.items()}, rows)
        names = [[f"group_{number}_{name}" for name in self._params.label_cols] for number in range(len(self._metrics))]
        return {"loss": means["loss"], "all_metrics": [{name: means[name] for name in group} for group in names]}
