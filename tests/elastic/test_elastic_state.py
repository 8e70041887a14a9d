"""Commits, restores and syncs, in a job whose ranks do not change."""

import copy
import threading
import warnings

import pytest
import torch
from torch import nn

import horovod.torch as hvd
from horovod.common.exceptions import ArgumentError, MismatchError
from horovod.torch.elastic import state as registry
from ranks import GLOO2, SHM2, on_ranks


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


class Trainer:
    """Accumulates two passes, and zeroes after the step, so that nothing hides a stale gradient."""

    def __init__(self, seed, precision="plain", **options):
        torch.manual_seed(seed)
        self.precision, self.should_fail = precision, False
        self.model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(5)))
        self.model[0].weight.register_hook(self.fail_if_asked)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        hvd.DistributedOptimizer(self.optimizer, self.model.named_parameters(), backward_passes_per_step=2, **options)
        if precision == "O2":
            hvd.amp.initialize(self.model, self.optimizer, opt_level="O2", verbosity=0)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=precision == "scaler")
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.state = hvd.elastic.TorchState(
            self.model, self.optimizer, schedule=self.schedule, scaler=self.scaler, step=0
        )

    def fail_if_asked(self, _):
        if self.should_fail:
            self.should_fail = False
            raise ZeroDivisionError

    def backward(self, number):
        generator = torch.Generator().manual_seed(100 * self.state.step + 10 * number + hvd.rank())
        loss = self.model(torch.randn(3, 4, generator=generator)).float().square().mean() * 8
        if self.precision == "O2":
            with hvd.amp.scale_loss(loss, self.optimizer) as scaled:
                scaled.backward()
        else:
            self.scaler.scale(loss).backward()

    def train(self, steps):
        for _ in range(steps):
            self.backward(0)
            self.backward(1)
            self.scaler.unscale_(self.optimizer)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
            self.schedule.step()
            self.state.step += 1

    def outcome(self):
        optimizer = self.optimizer.state_dict()
        scales = vars(self.optimizer._precision.scalers[0]) if self.precision == "O2" else self.scaler.state_dict()
        parts = optimizer["state"], optimizer.get("amp_master_weights"), self.schedule.get_last_lr(), scales
        return copy.deepcopy([self.model.state_dict(), *parts])


@on_ranks(SHM2, GLOO2)
@pytest.mark.parametrize("precision", ["plain", "scaler", "O2"])
def test_a_restore_from_any_point_leaves_no_trace(precision):
    straight = Trainer(0, precision, op=hvd.Sum)
    straight.train(8)
    expected = straight.outcome()

    trainer = Trainer(0, precision, op=hvd.Sum)
    for committed_steps in (0, 3, 2):
        trainer.train(committed_steps)
        trainer.state.commit()
        for passes in range(3):
            trainer.train(2)
            for number in range(passes):
                trainer.backward(number)
            if passes == 2:
                trainer.scaler.unscale_(trainer.optimizer)
            else:
                trainer.should_fail = True
                with pytest.raises(ZeroDivisionError):
                    trainer.backward(passes)
            trainer.state.restore()
    trainer.train(3)
    assert_same(trainer.outcome(), expected)


@on_ranks(SHM2)
@pytest.mark.parametrize("precision", ["plain", "scaler", "O2"])
def test_a_fresh_rank_gets_everything_and_keeps_it(precision):
    trainer = Trainer(0, precision)
    trainer.train(7)
    expected = trainer.outcome()
    veteran, trainer = trainer, Trainer(1, precision)
    if hvd.rank() == 0:
        trainer = veteran
    trainer.state.sync()
    assert_same(trainer.outcome(), expected)
    trainer.state.step = -1
    trainer.state.restore()
    assert_same(trainer.outcome(), expected)
    assert trainer.state.step == 7


@on_ranks(SHM2)
def test_a_commit_inside_an_accumulation_keeps_the_last_whole_step():
    trainer = Trainer(0)
    trainer.train(1)
    trainer.state.commit()
    trainer.backward(0)
    trainer.state.step = 50
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        trainer.state.commit()
    trainer.state.restore()
    assert trainer.state.step == 1
    trainer.train(1)
    trainer.backward(0)
    with pytest.warns(UserWarning, match="saved nothing"):
        trainer.state.commit()
    trainer.state.optimizer.synchronize()
    with pytest.warns(UserWarning, match="saved nothing"):
        trainer.state.commit()


@on_ranks(SHM2)
def test_a_gans_stray_gradients_do_not_hold_a_commit_back():
    models = {"maker": nn.Linear(2, 2), "critic": nn.Linear(2, 1)}
    optimizers = [hvd.DistributedOptimizer(torch.optim.SGD(each.parameters(), 0.1)) for each in models.values()]
    state = hvd.elastic.TorchState(models=models, optimizers=optimizers, step=0)
    state.sync()
    models["critic"](models["maker"](torch.ones(2))).sum().backward()
    optimizers[0].step()
    state.step, weight = 1, models["maker"].weight.clone()
    state.commit()
    nn.init.zeros_(models["maker"].weight)
    state.restore()
    assert state.step == 1 and state.models is models
    assert_same(hvd.allgather_object(models["maker"].weight.detach()), [weight, weight])


@on_ranks(SHM2)
def test_plain_values_are_copied_deeply_both_ways():
    temperature = nn.Parameter(torch.tensor(1.0 + hvd.rank()))
    state = hvd.elastic.TorchState(log=[[hvd.rank()]], loss=None, temperature=temperature)
    state.log[0].append("uncommitted")
    state.loss = temperature * 3
    state.sync()
    for _ in range(2):
        state.log[0].append("lost")
        temperature.detach().zero_()
        state.restore()
        assert (state.log, state.loss, temperature) == ([[0, "uncommitted"]], 3, 1)
        assert state.temperature is temperature


class Vocabulary(nn.BatchNorm1d):
    def get_extra_state(self):
        return self.words

    def set_extra_state(self, words):
        self.words = words


@on_ranks(SHM2)
def test_buffers_extra_state_and_a_replaced_model():
    model = Vocabulary(2)
    model.words = ["word"] * (1 + hvd.rank())
    model.running_mean += 1 + hvd.rank()
    state = hvd.elastic.TorchState(nn.Linear(1, 1))
    with torch.inference_mode():
        state.model = model
    state.sync()
    for _ in range(2):
        model.words.append("lost")
        model(torch.randn(3, 2))
        state.restore()
        assert (model.words, model.running_mean.tolist(), model.num_batches_tracked) == (["word"], [1, 1], 0)


@on_ranks(SHM2)
def test_a_commit_reuses_its_memory():
    trainer = Trainer(0)
    trainer.train(1)
    trainer.state.commit()
    with torch.profiler.profile(profile_memory=True) as profile:
        trainer.state.commit()
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) == 0


class SetHandler(registry.StateHandler):
    def save(self):
        self.saved = set(self.value)

    def restore(self):
        self.value.intersection_update(self.saved)

    def sync(self):
        self.value.update(*hvd.allgather_object(self.value))


@on_ranks(SHM2)
def test_a_custom_handler():
    usual, seen = registry.get_handler_registry(), {hvd.rank()}
    registry.set_handler_registry([*usual, (set, SetHandler)])
    state = hvd.elastic.TorchState(seen=seen)
    registry.set_handler_registry(usual)
    state.sync()
    seen.add(9)
    state.restore()
    assert state.seen is seen and seen == {0, 1}


@on_ranks(SHM2)
def test_outside_an_elastic_job_run_syncs_and_calls_once():
    @hvd.elastic.run
    def train(state, error=None):
        calls.append(state.value)
        state.commit()
        if error:
            raise error
        return "done"

    calls, state = [], hvd.elastic.ObjectState(hvd.broadcast_object, hvd.rank, value=hvd.rank())
    assert train(state) == "done"
    with pytest.raises(hvd.HorovodInternalError):
        train(state, error=hvd.HorovodInternalError())
    assert calls == [0, 0]


@on_ranks(SHM2)
def test_bad_input():
    state = hvd.elastic.TorchState(value=1)
    for call, words in [
        (lambda: hvd.elastic.run(print)(nn.Linear(1, 1)), "first argument"),
        (lambda: hvd.elastic.run(state), "decorates a function"),
        (lambda: hvd.elastic.TorchState(commit=1), "another name"),
        (lambda: hvd.elastic.TorchState(lock=threading.Lock()), "state.lock cannot be copied"),
        (lambda: state.register_reset_callbacks(print), "list of functions"),
        (lambda: registry.set_handler_registry({set: SetHandler}), "pairs"),
    ]:
        with pytest.raises(ArgumentError, match=words):
            call()
    with pytest.raises(MismatchError, match="weight"):
        hvd.elastic.TorchState(nn.Linear(1 + hvd.rank(), 1)).sync()


@on_ranks(SHM2)
def test_objects_that_are_assigned_after_the_state_is_made_stay_connected():
    state = hvd.elastic.TorchState(schedule=None, critics=None, sampler=None)
    state.sampler = sampler = hvd.elastic.ElasticSampler(range(8))
    state.critics = critics = [nn.Linear(1, 1)]
    (critic,) = critics
    nn.init.constant_(critic.bias, 1 + hvd.rank())
    state.model = model = nn.Linear(1, 1)
    state.optimizer = optimizer = torch.optim.SGD(model.parameters(), 0.1 + hvd.rank())
    state.schedule = schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    hvd.elastic.run(lambda state: (sampler.record_batch(0, 2), state.restore()))(state)
    assert state.sampler is sampler and sampler.processed_num == 0
    assert (state.model, state.optimizer, state.schedule) == (model, optimizer, schedule)
    assert optimizer.param_groups[0]["lr"] == 0.1 and state.critics[0] is critic and critic.bias == 1

    @hvd.elastic.run
    def train(state):
        state.optimizer = optimizer

    with pytest.raises(ArgumentError, match="before that function"):
        train(hvd.elastic.TorchState(model))


@on_ranks(SHM2)
def test_a_late_object_is_copied_whole_where_it_cannot_be_kept_in_place():
    state = hvd.elastic.TorchState(teacher=None, best=None, later=None, pool=[])
    if hvd.rank() == 0:
        state.teacher = nn.Linear(1, 1)
    state.best = nn.Linear(1, 1)
    state.best, state.pool = None, [nn.Linear(1, 1)]
    hvd.elastic.run(lambda state: (state.pool.append(nn.Linear(1, 1)), state.restore()))(state)
    assert len(set(hvd.allgather_object(state.teacher.bias.item()))) == 1
    assert state.best is None and len(state.pool) == 1
    state.later = nn.Linear(1, 1)  # At a restart this name holds None again, so its checkpoint needs the whole.
    assert isinstance(state.state_dict()["values"]["later"], nn.Linear)


@on_ranks(SHM2)
def test_a_late_object_loads_the_copy_that_format_1_holds():
    state, saved = hvd.elastic.TorchState(teacher=None), nn.Linear(1, 1)
    state.teacher = teacher = nn.Linear(1, 1)
    state.load_state_dict({"version": 1, "values": {"model": None, "optimizer": None, "teacher": saved}})
    assert state.teacher is teacher and teacher.bias == saved.bias


@on_ranks(SHM2)
def test_an_object_cannot_be_replaced_by_what_has_no_state_dict():
    model = nn.Linear(1, 1)
    state = hvd.elastic.TorchState(model, torch.optim.SGD(model.parameters(), 0.1), critics=[nn.Linear(1, 1)])
    for name in "model", "optimizer", "critics":
        with pytest.raises(ArgumentError, match=f"state.{name} is saved through state_dict"):
            setattr(state, name, None)
    state.commit()
    assert state.model is model and state.state_dict()["values"]["model"]["bias"] == model.bias


@on_ranks(SHM2)
def test_a_list_of_models_that_has_grown_is_refused():
    state = hvd.elastic.TorchState(models=[nn.Linear(1, 1)])
    state.models.append(nn.Linear(1, 1))
    with pytest.raises(ArgumentError, match="gained or lost members"):
        state.commit()
