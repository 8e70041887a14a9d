"""A setting that has changed since the checkpoint is used, or the job is refused."""

import re

import pytest
from checkpoint_jobs import run

from ranks import run_script

# Its arguments are the number of steps and the code that sets the job up, so that a change makes another command.
SCHEDULED = """
from torch.optim.lr_scheduler import *
model, values, callbacks, wrapping = nn.Linear(2, 1), {}, [], {}
def wrapped(kind, *arguments, **options):
    return hvd.DistributedOptimizer(kind(model.parameters(), *arguments, **options), **wrapping)
def after_step(): pass
exec(sys.argv[2])
if "scheduler" in globals():
    values["scheduler"] = scheduler
state = hvd.elastic.TorchState(model, optimizer, step=0, **values)
state.register_reset_callbacks(callbacks)

@hvd.elastic.run
def train(state):
    while state.step < int(sys.argv[1]):
        group = optimizer.param_groups[0]
        print(f"rank {hvd.rank()} step {state.step} has {float(group['lr'])!r} {group.get('momentum')!r}")
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        if "scheduler" in values:
            scheduler.step()
        state.step += 1
        after_step()
        state.commit()

train(state)
"""


def rates(output, rank=0):
    return [float(rate) for rate in re.findall(rf"rank {rank} step \d+ has (\S+)", output)]


def options(output):
    return re.findall(r"rank 0 step \d+ has (.*)", output)


@pytest.mark.parametrize("wrapping", [{}, {"shard_state": True}, {"average_weights_every": 3}], ids=str)
def test_changed_options_reach_every_rank_with_one_line(tmp_path, wrapping):
    set_up = f"wrapping = {wrapping}; optimizer = wrapped(optim.SGD, %s)"
    run(tmp_path, SCHEDULED, 2, set_up % "0.5, 0.9", ranks=2)
    output = run(tmp_path, SCHEDULED, 4, set_up % "0.25, 0.8", ranks=2)
    assert rates(output, 0) == rates(output, 1) == [0.25, 0.25] and options(output)[0] == "0.25 0.8"
    (line,) = (line for line in output.splitlines() if "began as" in line)
    assert "lr began as 0.5 and is now 0.25" in line and "momentum began as 0.9 and is now 0.8" in line
    assert "began as" not in run(tmp_path, SCHEDULED, 5, set_up % "0.25, 0.8", ranks=2)


@pytest.mark.parametrize(("choice", "rate"), [("new", 3.0), ("saved", 0.25)])
def test_a_rate_that_training_has_changed_needs_a_choice(tmp_path, choice, rate):
    set_up = "optimizer = wrapped(optim.SGD, %s)\ndef after_step(): optimizer.param_groups[0]['lr'] /= 2"
    run(tmp_path, SCHEDULED, 2, set_up % 1)
    output = run(tmp_path, SCHEDULED, 3, set_up % 3, ranks=2, fails=True)
    assert "lr began as 1 and is now 3 (the checkpoint has 0.25)" in output and "--changed-settings saved" in output
    assert rates(output) == []
    assert rates(run(tmp_path, SCHEDULED, 3, set_up % 3, flags=f"--changed-settings {choice}")) == [rate]
    assert rates(run(tmp_path, SCHEDULED, 4, set_up % 3)) == [rate / 2]


@pytest.mark.parametrize(
    ("kind", "option", "flags"), [("RMSprop", "momentum=0.9", ""), ("Adam", "amsgrad=True", "--changed-settings new")]
)
def test_an_option_whose_state_is_missing_is_refused(tmp_path, kind, option, flags):
    run(tmp_path, SCHEDULED, 1, f"optimizer = wrapped(optim.{kind})")
    changed = f"optimizer = wrapped(optim.{kind}, {option})"
    assert "lacks the state" in run(tmp_path, SCHEDULED, 2, changed, flags=flags, fails=True)
    assert len(rates(run(tmp_path, SCHEDULED, 2, changed, flags="--changed-settings saved"))) == 1


def test_another_optimizer_is_refused(tmp_path):
    run(tmp_path, SCHEDULED, 1, "optimizer = wrapped(optim.Adam)")
    output = run(tmp_path, SCHEDULED, 2, "optimizer = wrapped(optim.AdamW)", flags="--changed-settings new", fails=True)
    assert "began as 'Adam' and is now 'AdamW'" in output and "--weights-from" in output


SCHEDULES = {
    "cosine": "CosineAnnealingLR(optimizer, length)",
    "one cycle": "OneCycleLR(optimizer, rate, total_steps=length)",
    "milestones": "MultiStepLR(optimizer, [length // 4, length // 2])",
    "function": "LambdaLR(optimizer, lambda step: 1 - step / length)",
    "warm-up": "SequentialLR(optimizer, [LinearLR(optimizer, 0.1, 1, 2), CosineAnnealingLR(optimizer, length)], [2])",
}


def scheduled(schedule, rate, length):
    return f"rate, length = {rate}, {length}; optimizer = wrapped(optim.SGD, rate, 0.9); scheduler = {schedule}"


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_changed_schedule_is_that_of_a_job_which_had_it_from_the_start(tmp_path, name):
    run(tmp_path, SCHEDULED, 4, scheduled(SCHEDULES[name], 0.5, 6))
    changed = scheduled(SCHEDULES[name], 0.2, 12)
    resumed = run(tmp_path, SCHEDULED, 10, changed)
    unbroken = run(tmp_path, SCHEDULED, 10, changed, flags="--checkpoint-dir other")
    assert options(resumed) == options(unbroken)[4:] and "using the script's new settings" in resumed


def test_a_schedule_that_ends_before_the_checkpoint_is_refused(tmp_path):
    run(tmp_path, SCHEDULED, 8, scheduled(SCHEDULES["one cycle"], 0.5, 12))
    output = run(tmp_path, SCHEDULED, 9, scheduled(SCHEDULES["one cycle"], 0.5, 5), fails=True)
    assert "ends before the checkpoint's step 8" in output


@pytest.mark.parametrize(
    "schedule",
    [
        "ChainedScheduler([StepLR(optimizer, length), ExponentialLR(optimizer, 0.5)])",
        "StepLR(optimizer, length); values['plateau'] = ReduceLROnPlateau(optimizer)",
    ],
    ids=["chained", "with a metric"],
)
def test_a_schedule_that_cannot_be_replayed_needs_a_choice(tmp_path, schedule):
    run(tmp_path, SCHEDULED, 2, scheduled(schedule, 1, 100))
    assert "--changed-settings new" in run(tmp_path, SCHEDULED, 5, scheduled(schedule, 1, 3), fails=True)
    first, second = rates(run(tmp_path, SCHEDULED, 4, scheduled(schedule, 1, 3), flags="--changed-settings new"))
    assert second <= first / 10


RESCALES = "callbacks = [lambda: optimizer.param_groups[0].update(lr=%s * hvd.size())]"
HALVES = "scheduler = LambdaLR(optimizer, lambda step: 0.5**step)"


@pytest.mark.parametrize(
    ("set_up", "expected"),
    [
        ("optimizer = wrapped(optim.SGD, 1)", [1, 1]),
        ("optimizer = wrapped(optim.SGD, hvd.size())", [2, 2]),
        (f"optimizer = wrapped(optim.SGD, 1); {RESCALES % 3}", [6, 6]),
        (f"optimizer = wrapped(optim.SGD, hvd.size()); {RESCALES % 1}", [2, 2]),
        (f"optimizer = wrapped(optim.SGD, hvd.size()); {HALVES}", [0.5, 0.25]),
        (f"optimizer = wrapped(optim.SGD, hvd.size()); {HALVES}; {RESCALES % 1}", [2, 0.25]),
    ],
    ids=["fixed", "scaled", "callback", "scaled, callback", "scaled schedule", "scaled schedule, callback"],
)
def test_the_rate_on_another_number_of_ranks(tmp_path, set_up, expected):
    run(tmp_path, SCHEDULED, 2, set_up)
    output = run(tmp_path, SCHEDULED, 4, set_up, ranks=2)
    assert rates(output, 0) == rates(output, 1) == expected


def test_reset_callbacks_do_not_run_on_the_same_number_of_ranks(tmp_path):
    set_up = f"optimizer = wrapped(optim.SGD, 1); {RESCALES % 3}"
    run(tmp_path, SCHEDULED, 1, set_up)
    assert rates(run(tmp_path, SCHEDULED, 2, set_up)) == [1]


SAMPLED = """
length, seed, steps = map(int, sys.argv[1:])
sampler = hvd.elastic.ElasticSampler(range(length), seed=seed)

@hvd.elastic.run
def train(state):
    while state.epoch < 2:
        sampler.set_epoch(state.epoch)
        for number, row in enumerate(sampler):
            print("epoch", state.epoch, "row", row)
            sampler.record_batch(number, 1)
            state.step += 1
            state.commit()
            if state.step == steps:
                return
        state.epoch += 1

train(hvd.elastic.TorchState(sampler=sampler, epoch=0, step=0))
"""


def rows(output, epoch):
    return sorted(map(int, re.findall(rf"epoch {epoch} row (\d+)", output)))


@pytest.mark.parametrize(("length", "seed"), [(7, 0), (2, 0), (6, 1)], ids=["grown", "shrunk", "seed"])
def test_a_sampler_that_changes_in_mid_epoch_needs_a_choice(tmp_path, length, seed):
    run(tmp_path, SAMPLED, 6, 0, 3)
    assert "3 samples of its epoch trained" in run(tmp_path, SAMPLED, length, seed, 99, fails=True)
    assert "in the script" in run(tmp_path, SAMPLED, length, seed, 99, flags="--changed-settings saved", fails=True)
    assert rows(run(tmp_path, SAMPLED, length, seed, 99, flags="--changed-settings new"), 0) == list(range(length))


def test_a_data_set_may_change_between_epochs(tmp_path):
    run(tmp_path, SAMPLED, 6, 0, 6)
    output = run(tmp_path, SAMPLED, 8, 0, 99, ranks=2)
    assert (rows(output, 0), rows(output, 1)) == ([], list(range(8)))
    assert "len(dataset) began as 6 and is now 8" in output


PLAIN = """
import argparse

@hvd.elastic.run
def train(state):
    print("has", state.value)
    exec(sys.argv[2])
    for _ in range(2):
        state.step += 1
        state.commit()

train(hvd.elastic.TorchState(value=eval(sys.argv[1]), step=0))
"""


def test_a_plain_setting_is_used_unless_training_has_changed_it(tmp_path):
    config = "argparse.Namespace(decay=%s, device=torch.device('cpu'))"
    run(tmp_path, PLAIN, config % 1, "")
    output = run(tmp_path, PLAIN, config % 2, "state.value.decay = 5", ranks=2)
    assert output.count("has Namespace(decay=2,") == 2 and "state.value began as" in output
    assert "(the checkpoint has {'decay': 5," in run(tmp_path, PLAIN, config % 3, "", fails=True)


def test_a_changed_setting_does_not_replace_a_tensor_beside_it(tmp_path):
    value = "{'decay': %s, 'mean': torch.zeros(2)}"
    run(tmp_path, PLAIN, value % 1, "state.value['mean'] += 1")
    assert "--changed-settings new" in run(tmp_path, PLAIN, value % 2, "", fails=True)


def test_random_initial_tensors_are_no_settings(tmp_path):
    value = "[torch.full([1], float(os.getpid()))]"
    run(tmp_path, PLAIN, value, "state.value[0].fill_(7)")
    output = run(tmp_path, PLAIN, value, "")
    assert "has [tensor([7.])]" in output and "began as" not in output


def test_a_value_that_the_same_script_computes_anew_keeps_the_checkpoints(tmp_path):
    first = re.search(r"has \d+", run(tmp_path, PLAIN, "time.time_ns()", ""))[0]
    output = run(tmp_path, PLAIN, "time.time_ns()", "")
    assert first in output and "keeping the checkpoint's values" in output


def test_a_model_or_optimizer_that_is_added_or_left_out(tmp_path):
    body = """
        hvd.init()
        for name, (first, second) in {"added": ("m", "mo"), "optimizer": ("mo", "m"), "model": ("m", "")}.items():
            given, model = first if os.environ["RUN"] == "1" else second, torch.nn.Linear(1, 1)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            state = hvd.elastic.TorchState(model if "m" in given else None, optimizer if "o" in given else None, runs=0)
            state.checkpoint_name = name

            @hvd.elastic.run
            def train(state):
                state.runs += 1
                state.commit()
                print(name, state.runs, type(state.optimizer).__name__)

            try:
                train(state)
            except ValueError as error:
                print(error)
    """
    for turn in "12":
        code, output = run_script(tmp_path, body, 1, ["--checkpoint-dir", "saved"], RUN=turn)
    assert code == 0 and "added 2 SGD" in output, output
    assert "an optimizer in state.optimizer" in output and "a model in state.model" in output, output
