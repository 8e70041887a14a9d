import os
import pickle
import subprocess
import sys
import zipfile
from unittest import mock

import numpy as np
import pytest
from keras_jobs import EVERY_KERAS, IS_RANK, JAX, KERAS2, TENSORFLOW, TORCH, keras_environment  # noqa: F401
from numpy.testing import assert_allclose, assert_array_equal

from horovod.common.exceptions import HostsUpdatedInterrupt
from ranks import on_ranks

if IS_RANK:
    if os.environ["TF_USE_LEGACY_KERAS"] == "1":
        import tf_keras as keras

        import horovod.tensorflow.keras as hvd
    else:
        import keras

        import horovod.keras as hvd
    from horovod._keras.variables import variables_of

pytestmark = pytest.mark.usefixtures("keras_environment")
X, Y = (np.random.default_rng(width).normal(size=(16, width)).astype("float32") for width in (3, 1))


def make_model(seed=0, *extra, is_built=True):
    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Dense(4, "tanh"), *extra, keras.layers.Dense(1)]
    return keras.Sequential([keras.Input((3,)), *layers] if is_built else layers)


def fit_share(model, batch_size=4, y=Y, **options):
    rows = slice(hvd.rank(), None, 2)
    return model.fit(X[rows], y[rows], batch_size=batch_size, shuffle=False, verbose=0, **options).history


def broadcast():
    return hvd.callbacks.BroadcastGlobalVariablesCallback(0)


def assert_same_weights(model, other):
    for ours, expected in zip(model.get_weights(), other.get_weights(), strict=True):
        assert_allclose(ours, expected, atol=1e-5)


def assert_replicas_agree(arrays):
    for ours, theirs in zip(*hvd.allgather_object(arrays), strict=True):
        assert_array_equal(ours, theirs)


@on_ranks(*EVERY_KERAS)
def test_fit_save_and_resume_give_the_weights_of_one_process(tmp_path):
    def optimizer():
        return keras.optimizers.Adam(0.05, global_clipnorm=0.5)

    alone, model, path = make_model(), make_model(hvd.rank()), str(tmp_path / "model.keras")
    alone.compile(optimizer(), "mse")
    losses = alone.fit(X, Y, batch_size=8, epochs=2, shuffle=False, verbose=0).history["loss"]
    model.compile(hvd.DistributedOptimizer(optimizer()), "mse")
    fit_share(model, callbacks=[broadcast()])
    if hvd.rank() == 0:  # the other rank starts afresh
        model.save(path)
        assert b"horovod" not in zipfile.ZipFile(path).read("config.json")
        model = hvd.load_model(path)
    else:
        model = make_model(5)
        model.compile(hvd.DistributedOptimizer(optimizer()), "mse")
    history = fit_share(model, callbacks=[broadcast(), hvd.callbacks.MetricAverageCallback()])
    assert_same_weights(model, alone)
    assert_allclose(history["loss"], losses[1:], rtol=1e-4)


@on_ranks(*EVERY_KERAS)
def test_passes_add_up_to_a_step():
    alone, model = make_model(), make_model()
    alone.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
    alone.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
    options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True, "gradient_predivide_factor": 2}
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1, momentum=0.9), **options), "mse")
    fit_share(model, batch_size=2)
    assert_same_weights(model, alone)
    assert model.optimizer.iterations.numpy() == 4


@on_ranks(*EVERY_KERAS)
def test_one_ranks_overflow_skips_the_step_on_all():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        model = make_model()
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse")
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert "LossScale" in type(model.optimizer).__name__
    start, calm = model.get_weights(), model.predict(X, verbose=0).astype("float32") + 0.05
    fit_share(model, batch_size=8, y=calm + 1e4 * hvd.rank())
    assert_array_equal(model.get_weights()[0], start[0])
    fit_share(model, batch_size=8, y=calm)
    assert not np.array_equal(model.get_weights()[0], start[0])
    assert_replicas_agree(model.get_weights())


@on_ranks(*EVERY_KERAS)
def test_a_model_that_is_built_by_its_first_batch():
    model = make_model(hvd.rank(), is_built=False)
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.1), compression=hvd.Compression.fp16), "mse")
    fit_share(model, callbacks=[broadcast()])
    assert_replicas_agree(model.get_weights())


@on_ranks(*EVERY_KERAS)
def test_a_shared_layer_whose_name_ends_in_a_local_ones_shares_its_slots():
    inputs, head = keras.Input((3,)), keras.layers.Dense(1, name="head")
    model = keras.Model(inputs, head(keras.layers.Dense(4, name="aux_head")(inputs)))
    optimizer = hvd.PartialDistributedOptimizer(keras.optimizers.Adam(0.0), local_layers=head)
    model.compile(optimizer, "mse")
    model.train_on_batch(X, Y)
    slots = {shape: [each for each in variables_of(optimizer) if each.shape == shape] for shape in [(3, 4), (4, 1)]}
    for slot in [*slots[3, 4], *slots[4, 1]]:
        slot.assign(np.full(slot.shape, hvd.rank(), "float32"))
    hvd.elastic.KerasState(model).sync()
    assert [[slot.numpy().max() for slot in each] for each in slots.values()] == [[0, 0], [hvd.rank()] * 2]


@on_ranks(*EVERY_KERAS)
def test_local_layers_stay_apart():
    model = make_model(hvd.rank())
    model.compile(hvd.PartialDistributedOptimizer(keras.optimizers.Adam(0.1), local_layers=model.layers[-1]), "mse")
    fit_share(model, callbacks=[broadcast()])
    assert_replicas_agree(model.get_weights()[:2])
    assert not np.allclose(*hvd.allgather_object(model.get_weights()[2]))


@on_ranks(TORCH)
def test_a_local_overflow_or_norm_cannot_part_the_ranks():
    shared, local = keras.Variable(1.0), keras.Variable(1.0)
    gradients = [keras.ops.convert_to_tensor(each) for each in (1.0, np.inf if hvd.rank() else 1.0)]
    optimizer = hvd.DistributedOptimizer(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0), 2.0))
    optimizer.register_local_var(local)
    optimizer.apply(gradients, [shared, local])
    assert (shared.numpy(), optimizer.dynamic_scale.numpy()) == (1, 1)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0, global_clipnorm=1.0))
    optimizer.register_local_var(local)
    with pytest.raises(ValueError, match="global_clipnorm"):
        optimizer.apply(gradients, [shared, local])


@on_ranks(*EVERY_KERAS)
def test_schedules_correct_the_momentum():
    """With the correction, Keras's SGD moves as one whose velocity leaves the learning rate out."""
    sgd = keras.optimizers.legacy.SGD if keras.__name__ == "tf_keras" else keras.optimizers.SGD
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    model.compile(hvd.DistributedOptimizer(sgd(0.1, momentum=0.5)), "mse")
    callbacks = [
        hvd.callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=2),
        hvd.callbacks.LearningRateScheduleCallback(0.1, 0.5, start_epoch=2),
    ]
    log = model.fit(np.ones((2, 1)), np.ones((2, 1)), batch_size=1, epochs=4, verbose=0, callbacks=callbacks).history
    weight = velocity = 0
    for rate in [0.0625, 0.075, 0.0875, 0.1, 0.1, 0.1, 0.05, 0.05]:
        velocity = 0.5 * velocity + 2 * (weight - 1)
        weight -= rate * velocity
    assert_allclose(model.get_weights()[0].item(), weight, rtol=1e-5)
    assert_allclose(log["lr"], [0.075, 0.1, 0.1, 0.05], rtol=1e-5)


@on_ranks(TORCH)
def test_a_momentum_that_holds_no_learning_rate_is_not_corrected():
    models = make_model(), make_model()
    for model, corrects in zip(models, (True, False), strict=True):
        model.compile(hvd.DistributedOptimizer(keras.optimizers.Muon(0.01)), "mse")
        schedule = hvd.callbacks.LearningRateScheduleCallback(
            0.01, lambda epoch: 10**epoch, momentum_correction=corrects
        )
        model.fit(X, Y, batch_size=8, epochs=2, shuffle=False, verbose=0, callbacks=[schedule])
    assert_same_weights(*models)


@on_ranks(KERAS2)
def test_the_estimators_pickle_of_a_model_keeps_a_legacy_optimizer():
    pytest.importorskip("pyspark")
    from horovod.spark.keras._pickling import dumps

    model = make_model()
    model.compile(keras.optimizers.legacy.SGD(0.1, momentum=0.9), "mse")
    model.fit(X, Y, batch_size=8, verbose=0)
    copied = pickle.loads(dumps(model, None))
    for either in model, copied:
        either.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
    assert_same_weights(copied, model)


@on_ranks(*EVERY_KERAS)
def test_collectives_and_the_elastic_state(tmp_path):
    assert float(hvd.allreduce(1.0 + hvd.rank())) == 1.5
    assert_array_equal(hvd.allgather([hvd.rank()]), [0, 1])
    assert_array_equal(hvd.broadcast(np.array([hvd.rank()]), 1), [1])
    assert_array_equal(hvd.reducescatter([1.0, 2.0], op=hvd.Sum), [2 + 2 * hvd.rank()])
    model = make_model(hvd.rank())
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.1)), "mse")
    state = hvd.elastic.KerasState(model, epoch=hvd.rank(), batch=0)
    state.sync()
    best = hvd.callbacks.BestModelCheckpoint("loss", filepath=str(tmp_path / f"{hvd.rank()}.keras"))
    fit_share(model, callbacks=[hvd.elastic.UpdateEpochStateCallback(state), best])
    assert state.epoch == 1 and os.path.exists(best.filepath)
    state.restore()
    assert_same_weights(model, make_model(0))
    assert state.epoch == 0 and model.optimizer.iterations.numpy() == 0


@on_ranks(TORCH, KERAS2)
def test_the_settings_of_an_optimizer_include_its_schedule_and_loss_scale():
    optimizers = keras.optimizers.legacy if os.environ["TF_USE_LEGACY_KERAS"] == "1" else keras.optimizers
    inner = optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 50), momentum=0.9, clipnorm=2.0)
    model = make_model()
    model.compile(hvd.DistributedOptimizer(keras.mixed_precision.LossScaleOptimizer(inner, initial_scale=8)), "mse")
    state = hvd.elastic.KerasState(model)
    texts = state._contents.settings_groups()[0].texts
    expected = {"class": "'SGD with loss scaling'", "learning_rate": "'CosineDecay'", "learning_rate.decay_steps": "50"}
    assert texts.items() >= (expected | {"momentum": "0.9", "clipnorm": "2", "initial_scale": "8"}).items()


@on_ranks(TORCH, KERAS2)
def test_a_state_refuses_a_model_that_a_process_set_trains():
    model, second = make_model(hvd.rank()), hvd.add_process_set([1])
    optimizer = keras.optimizers.SGD(0.1)
    model.compile(hvd.DistributedOptimizer(optimizer, process_set=second) if hvd.rank() else optimizer, "mse")
    with pytest.raises(ValueError, match=r"process set of ranks \[1\]"):
        hvd.elastic.run(lambda state: None)(hvd.elastic.KerasState(model))
    assert_same_weights(model, make_model(hvd.rank()))
    hvd.remove_process_set(second)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ("arrays", [0, 1, 2, 3, 4, 0, 1, 2, 3, 4]),
        ("shortened", [0, 1, 2, 0, 1, 2]),  # The script plans 5 - state.batch steps, and all of those are taken.
        ("used generator", [0, 1, 2, 3, 4, 0, 1, 2, 3, 4]),
        ("one fit for each epoch", [0, 1, 2, 3, 4, 0, 1, 2, 3, 4]),
    ],
)
@on_ranks(TORCH, JAX)
def test_fit_goes_on_after_a_restore(data, expected):
    model, drawn, stops = make_model(), [], [(0, 3), (1, 0)] if data == "one fit for each epoch" else [(0, 3)]
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse")
    state = hvd.elastic.KerasState(model, epoch=0, batch=0, trained=[])
    generator = (drawn.append(number) or (X[:1], Y[:1]) for number in range(100))

    def stop(batch, logs):
        if (state.epoch, batch) in stops:
            stops.remove((state.epoch, batch))
            raise InterruptedError

    @hvd.elastic.run
    def train(state):
        notes = {"on_train_batch_begin": stop, "on_train_batch_end": lambda batch, logs: state.trained.append(batch)}
        kinds = hvd.elastic.UpdateEpochStateCallback, hvd.elastic.UpdateBatchStateCallback
        callbacks = [keras.callbacks.LambdaCallback(**notes), *(kind(state) for kind in kinds)]
        options = {"callbacks": [*callbacks, hvd.elastic.CommitStateCallback(state)], "verbose": 0, "shuffle": False}
        if data == "arrays":
            model.fit(X[:5], Y[:5], 1, epochs=2, initial_epoch=state.epoch, **options)
        elif data == "shortened":
            model.fit(X[:5], Y[:5], 1, steps_per_epoch=5 - state.batch, **options)
        elif data == "used generator":
            model.fit(generator, steps_per_epoch=5, epochs=2, initial_epoch=state.epoch, **options)
        else:
            while state.epoch < 2:
                model.fit(X[:5], Y[:5], 1, **options)

    for _ in range(len(stops)):
        with pytest.raises(InterruptedError):
            train(state)
        state.restore()
    train(state)
    assert state.trained == expected and model.optimizer.iterations.numpy() == len(expected)
    assert len(drawn) <= 12  # Keras may read a batch ahead, but the three that were trained on are not read again.


@on_ranks(TORCH, JAX)
def test_a_change_of_hosts_within_an_epoch_keeps_the_weights_and_the_batch():
    """On JAX, a fit() that an error ends would leave the moving average in the weights."""

    def trained(stops):
        model = make_model()
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1, use_ema=True)), "mse")
        state = hvd.elastic.KerasState(model, epoch=0)

        def stop(batch, logs):
            if batch in stops:
                stops.remove(batch)
                state._contents.prepare_reset()  # as check_host_updates() does
                raise HostsUpdatedInterrupt

        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=stop)]
        train = hvd.elastic.run(lambda state: fit_share(model, batch_size=2, callbacks=callbacks))
        if stops:
            with pytest.raises(HostsUpdatedInterrupt):
                train(state)
        return train(state), model.get_weights()

    np.testing.assert_equal(trained([2]), trained([]))


@on_ranks(TENSORFLOW, KERAS2)
def test_synchronized_batch_norm_in_a_saved_model(tmp_path):
    from horovod.tensorflow import SyncBatchNormalization

    model, path = make_model(0, SyncBatchNormalization()), str(tmp_path / f"{hvd.rank()}.keras")
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse")
    fit_share(model)
    model.save(path)
    model = hvd.load_model(path)
    fit_share(model)
    alone = make_model(0, keras.layers.BatchNormalization())
    alone.compile(keras.optimizers.SGD(0.1), "mse")
    alone.fit(X, Y, batch_size=8, epochs=2, shuffle=False, verbose=0)
    assert_same_weights(model, alone)
    if hvd.rank() == 0 and keras.__name__ == "keras":
        script = "import sys; sys.modules['horovod'] = None; import keras; print(keras.saving.load_model(sys.argv[1]).optimizer.iterations.numpy())"  # noqa: E501
        assert subprocess.check_output([sys.executable, "-c", script, path], text=True).split()[-1] == "2"


@on_ranks(TENSORFLOW)
def test_xla_is_off_unless_forced():
    import tensorflow as tf

    model = make_model()
    with mock.patch("tensorflow.config.list_physical_devices", return_value=[tf.config.PhysicalDevice("g", "GPU")]):
        assert make_model().jit_compile
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse", jit_compile="auto")
    fit_share(model)
    assert_replicas_agree(model.get_weights())
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse", jit_compile=True)
    with pytest.raises(NotImplementedError, match="jit_compile"):
        fit_share(model)


@on_ranks(TORCH, JAX)
def test_tensorflow_is_not_needed():
    """Keras itself imports TensorFlow where it finds it."""
    assert not [name for name in sys.modules if name.startswith("horovod") and "tensorflow" in name]


@on_ranks(TORCH)
def test_bad_input():
    for options, message in [
        ({"op": hvd.Max}, "op=hvd.Average"),
        ({"backward_passes_per_step": 0}, "whole number"),
        ({"op": hvd.Sum, "gradient_predivide_factor": 2}, "needs op=Average"),
        ({"compression": "fp16"}, "Compression.fp16"),
    ]:
        with pytest.raises(ValueError, match=message):
            hvd.DistributedOptimizer(keras.optimizers.SGD(), **options)
    with pytest.raises(ValueError, match="needs a Keras optimizer"):
        hvd.DistributedOptimizer("adam")
    with pytest.raises(ValueError, match="no weights yet"):
        hvd.PartialDistributedOptimizer(keras.optimizers.SGD(), local_layers=keras.layers.Dense(1))
    model = make_model()
    model.compile(keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 10)), "mse")
    with pytest.raises(ValueError, match="drift apart"):
        fit_share(model, callbacks=[broadcast()])
    with pytest.raises(ValueError, match="schedule of its own"):
        fit_share(model, callbacks=[hvd.callbacks.LearningRateWarmupCallback(0.1)])
