"""The Estimators on a real local Spark with two slots, beside one process."""

import contextlib
import os
import shutil
import sys
from decimal import Decimal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from sealed import inside, sealed  # noqa: F401

pytest.importorskip("pyspark")
pytestmark = pytest.mark.skipif(not shutil.which("java"), reason="Spark needs Java")

PIXELS, DIGIT = "pixels in.a `row'", 'the "digit"'
COLUMNS = {"feature_cols": [PIXELS], "label_cols": [DIGIT]}


@contextlib.contextmanager
def engine():
    from pyspark.sql import SparkSession

    options = {"spark.ui.enabled": "false", "spark.sql.shuffle.partitions": 2, "spark.ui.showConsoleProgress": "false"}
    with SparkSession.builder.master("local[2]").config(map=options).getOrCreate() as spark:
        yield spark


def new_store(name):
    from horovod.spark.common.store import Store

    return Store.create(f"stores/{name} store")


def one_process():
    """A backend that trains in this process, with no other rank."""
    import horovod.torch as hvd
    from horovod.spark.common.backend import Backend

    class OneProcess(Backend):
        def run(self, fn, args=(), kwargs=None, env=None):
            with contextlib.ExitStack() as stack:
                stack.callback(hvd.shutdown)
                return [fn(*args)]

        def num_processes(self):
            return 1

    return OneProcess()


def digits(spark):
    """Return the training rows, with dense and sparse vectors, and the held-out rows with their pixels and digits."""
    from pyspark.ml.linalg import Vectors
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    pixels, is_held_out = pixels / 16, np.arange(len(labels)) % 5 == 0
    vectors = [
        Vectors.dense(x) if n % 2 else Vectors.sparse(64, x.nonzero()[0], x[x != 0]) for n, x in enumerate(pixels)
    ]
    rows = [(n, vector, int(label)) for n, (vector, label) in enumerate(zip(vectors, labels, strict=True))]
    df = spark.createDataFrame(rows, ["n", PIXELS, DIGIT])
    return df.where("n % 5 != 0"), df.where("n % 5 = 0"), pixels[is_held_out].astype("float32"), labels[is_held_out]


def check_on_digits(spark, estimator, predict):
    """Fit on two ranks inside a pipeline, and compare with one process. Return the Model that was loaded again."""
    from pyspark.ml import Pipeline, PipelineModel

    training, held_out, pixels, labels = digits(spark)
    name = type(estimator).__module__
    estimator.setParams(**COLUMNS, store=new_store(name), epochs=8, validation=0.1, random_seed=0, verbose=0)
    alone = estimator.copy().setBackend(one_process()).fit(training)
    Pipeline(stages=[estimator.setNumProc(2)]).save(f"{name} before")
    fitted = Pipeline.load(f"{name} before").fit(training)
    fitted.save(f"{name} after")
    loaded = PipelineModel.load(f"{name} after")
    first, second = (
        [row[-1].toArray() for row in each.transform(held_out).sort("n").collect()] for each in (fitted, loaded)
    )
    assert np.array_equal(first, second) and np.allclose(first, predict(loaded.stages[0].getModel(), pixels), atol=1e-4)
    accuracies = [(np.argmax(each, 1) == labels).mean() for each in (first, predict(alone.getModel(), pixels))]
    print(f"{name}: two ranks {accuracies[0]:.1%}, one process {accuracies[1]:.1%}")
    assert accuracies[1] > 0.9 and accuracies[0] > accuracies[1] - 0.02
    assert loaded.transform(held_out).columns == ["n", PIXELS, DIGIT, f"{DIGIT}__output"]
    assert [path.name for path in Path(f"stores/{name} store").iterdir()] == ["runs"]
    return loaded.stages[0]


def perceptron():
    import torch

    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))


def predict_with_torch(model, pixels):
    import torch

    return model(torch.from_numpy(pixels)).detach().numpy()


@inside
def test_pytorch_on_digits(spark):
    import torch

    from horovod.spark.torch import TorchEstimator

    model = perceptron()
    estimator = TorchEstimator(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), 0.005),
        loss=torch.nn.CrossEntropyLoss(),
        metrics=[[lambda output, label: (output.argmax(1) == label).float().mean()]],
    )
    trained = check_on_digits(spark, estimator, predict_with_torch)
    history = trained.getHistory()
    assert [each["epoch"] for each in history] == list(range(8)) and history[-1]["train"]["loss"] < 0.3
    assert history[-1]["validation"]["all_metrics"][0][f"group_0_{DIGIT}"] > 0.85
    assert trained.getOptimizer().param_groups[0]["lr"] == 0.005
    torch.testing.assert_close(model.state_dict(), perceptron().state_dict())


@pytest.mark.slow
@inside
def test_lightning_on_digits(spark):
    import lightning
    import torch

    from horovod.spark.lightning import TorchEstimator

    features, label = PIXELS, DIGIT

    class Classifier(lightning.LightningModule):
        def __init__(self, layers):
            super().__init__()
            self.layers = layers

        def forward(self, pixels):
            return self.layers(pixels)

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self(batch[features]), batch[label])

        def validation_step(self, batch):
            self.log("val_loss", self.training_step(batch), batch_size=len(batch[label]), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.005)

    best = lightning.pytorch.callbacks.ModelCheckpoint(monitor="val_loss")
    estimator = TorchEstimator(model=Classifier(perceptron()), callbacks=[best])
    trained = check_on_digits(spark, estimator, predict_with_torch)
    assert trained.getHistory()["val_loss"] < 0.4 and estimator.getStore().get_checkpoints(trained.getRunId())


@pytest.mark.slow
@inside
def test_keras_on_digits(spark):
    import keras

    from horovod.spark.keras import KerasEstimator

    class Rectifier(keras.layers.Layer):
        def call(self, inputs):
            return keras.ops.relu(inputs)

    keras.utils.set_random_seed(0)
    layers = [keras.Input((8, 8)), keras.layers.Flatten(), keras.layers.Dense(64), Rectifier(), keras.layers.Dense(10)]
    estimator = KerasEstimator(
        model=keras.Sequential(layers),
        optimizer=keras.optimizers.Adam(0.005),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        custom_objects={"Rectifier": Rectifier},
    )
    trained = check_on_digits(spark, estimator, lambda model, pixels: model.predict_on_batch(pixels.reshape(-1, 8, 8)))
    assert len(trained.getHistory()["val_accuracy"]) == 8 and trained.getHistory()["val_accuracy"][-1] > 0.85
    assert float(trained.getModel().optimizer.learning_rate) == pytest.approx(0.005)


def weighted_rows(spark):
    """Two labels that are linear in an array and a number, except in rows of weight 0. Row 0 is for validation."""
    rows = [([float(n % 3), float(n % 2)], n % 4, float(n % 5 != 4), n == 0) for n in range(40)]
    rows = [(*row, row[0][0] + 2.0 * row[1] + 50 * (1 - row[2]), int(row[0][1])) for row in rows]
    return spark.createDataFrame(rows, ["array", "number", "weight", "held out", "real", "whole"])


def linear_estimators():
    import keras
    import torch

    from horovod.spark import keras as for_keras
    from horovod.spark import lightning as for_lightning
    from horovod.spark import torch as for_torch

    class TwoInTwoOut(torch.nn.Linear):
        def forward(self, array, number):
            return super().forward(torch.cat([array, number], 1)).split(1, 1)

    torch.manual_seed(0)
    for module in (for_torch, for_lightning):
        model = TwoInTwoOut(3, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.8)
        yield module.TorchEstimator(
            model=model, optimizer=optimizer, loss=[torch.nn.MSELoss(), torch.nn.functional.mse_loss]
        )
    inputs = keras.Input((2,)), keras.Input((1,))
    model = keras.Model(inputs, [keras.layers.Dense(1)(keras.layers.Concatenate()(inputs)) for _ in range(2)])
    yield for_keras.KerasEstimator(model=model, optimizer=keras.optimizers.SGD(0.05, momentum=0.8), loss=["mse", "mse"])


@pytest.mark.slow
@inside
def test_weights_several_columns_a_validation_column_and_resuming(spark):
    df = weighted_rows(spark)
    for number, estimator in enumerate(linear_estimators()):
        estimator.setParams(feature_cols=["array", "number"], label_cols=["real", "whole"], sample_weight_col="weight")
        estimator.setParams(store=new_store("linear"), backend=one_process(), validation="held out", run_id=str(number))
        estimator.setParams(batch_size=8, partitions_per_process=1, random_seed=0, verbose=0)
        estimator.setEpochs(15).fit(df)
        resumed = estimator.setEpochs(1).fit(df).setOutputCols(["a.b", "c"])
        predictions = resumed.transform(df.where("weight = 1"))
        assert predictions.dtypes[-2:] == [("a.b", "double"), ("c", "bigint")]
        assert all(abs(row.real - row["a.b"]) < 0.1 and row.whole == row.c for row in predictions.collect()), estimator
        assert resumed.transform(df.limit(0)).count() == 0


@inside
def test_lightning_resumes_a_pickle_only_from_a_file_that_others_cannot_write(spark):
    import torch

    from horovod.spark.lightning import TorchEstimator

    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, ("unpickled",)

    model, store, df = torch.nn.Linear(2, 1), new_store("shared"), weighted_rows(spark)
    estimator = TorchEstimator(model=model, optimizer=torch.optim.SGD(model.parameters(), 0), loss=torch.nn.MSELoss())
    estimator.setParams(feature_cols=["array"], label_cols=["real"], store=store, backend=one_process(), run_id="1")
    estimator.setParams(partitions_per_process=1, verbose=0)
    umask = os.umask(0o002)
    try:
        estimator.fit(df)
    finally:
        os.umask(umask)
    (path,) = map(Path, store.get_checkpoints("1"))
    assert path.stat().st_mode & 0o777 == 0o644
    saved = torch.load(path, weights_only=True)

    def resume(bias, mode, owner, **others):
        saved["state_dict"]["model.bias"].fill_(bias)
        torch.save(saved | others, path)
        path.chmod(mode)
        os.chown(path, owner, -1)
        return estimator.fit(df).getModel().bias.item()

    assert resume(3, 0o666, 12345) == 3
    for mode, owner in (0o664, os.geteuid()), (0o644, 12345):
        with pytest.raises(Exception, match=r"checkpoint\.ckpt holds a pickle.*chmod go-w"):
            resume(4, mode, owner, hyper_parameters=MakesFolder())
    assert not Path("unpickled").exists()
    assert resume(5, 0o644, os.geteuid(), hyper_parameters=MakesFolder()) == 5 and Path("unpickled").exists()


@inside
def test_two_ranks_on_uneven_parquet_give_the_weights_of_one_process(_):
    import pyarrow as pa
    import pyarrow.parquet as pq
    import torch

    from horovod.spark.torch import TorchEstimator

    torch.manual_seed(0)
    store, rows, model = new_store("parquet"), torch.randn(24, 3).double(), torch.nn.Linear(2, 1).double()
    Path(folder := store.get_localized_path(store.get_train_data_path())).mkdir(parents=True)
    for number, part in enumerate(rows.split([21, 1, 2])):
        pq.write_table(pa.table({"x": part[:, :2].tolist(), "y": part[:, 2].tolist()}), f"{folder}/{number}")
    estimator = TorchEstimator(
        model=model, optimizer=torch.optim.SGD(model.parameters(), 0.05), loss=torch.nn.MSELoss()
    )
    estimator.setParams(store=store, feature_cols=["x"], label_cols=["y"], num_proc=2, epochs=2, batch_size=4)
    with mock.patch("horovod.spark._tables.table._MOST_BYTES_TO_CHECK_HERE", 0):
        trained = estimator.setShuffle(False).setBackwardPassesPerStep(2).fit_on_parquet()

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        for group in rows.view(2, 3, 4, 3).transpose(0, 1).split(2):
            optimizer.zero_grad()
            for batch in group:
                ((model(batch[..., :2])[..., 0] - batch[..., 2]).square().mean() / 2).backward()
            optimizer.step()
    torch.testing.assert_close(trained.getModel().state_dict(), model.state_dict())


@inside
def test_bad_input_is_named_before_any_rank_starts(spark):
    import torch

    from horovod.common.exceptions import ArgumentError
    from horovod.spark.common.store import Store
    from horovod.spark.torch import TorchEstimator, TorchModel

    model, good = torch.nn.Linear(2, 1), [([1.0, 2.0], 1.0, 0)] * 3
    estimator = TorchEstimator(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), loss=torch.nn.MSELoss())
    estimator.setParams(store=new_store("bad"), feature_cols=["x.1"], label_cols=["y"], num_proc=2, shuffle=False)
    Path("a file").touch()
    cases = [
        ("has no column 'z'", good, {"label_cols": ["z"]}),
        ("Column 'x.1' has a null", [*good, (None, 1.0, 0)], {}),
        ("Column 'x.1' is ragged", [*good, ([1.0], 1.0, 0)], {}),
        ("Column 'held' has a null", [*good, ([1.0, 2.0], 1.0, None)], {"validation": "held"}),
        ("validation='held' gives no rows", good, {"validation": "held"}),
        ("The DataFrame has no rows", [], {}),
        ("has 1 rows to train on, for 2 ranks", good[:1], {}),
        ("Column 'x.1' has 2 values in each row", good, {"input_shapes": [[-1, 3]]}),
        ("cannot write to file://.*/a file/runs", good, {"store": Store.create("a file")}),
        ("feature_cols must be a list", good, {"feature_cols": "x.1"}),
        ("batch_size must be a whole number", good, {"batch_size": 0}),
        ("validation must be", good, {"validation": 1.5}),
        ("exactly one of loss and loss_constructors", good, {"loss": None}),
    ]
    for words, rows, params in cases:
        df = spark.createDataFrame(rows, "`x.1` array<double>, y double, held int")
        with (
            pytest.raises(ArgumentError, match=words),
            mock.patch("horovod.spark._api.run", side_effect=AssertionError),
        ):
            estimator.copy().setParams(**params).fit(df)
    assert [path.name for path in Path("stores/bad store").iterdir()] == ["runs"]
    with pytest.raises(TypeError, match=r"no parameter 'epoch'. Did you mean 'epochs'"):
        TorchEstimator(epoch=1)
    by_hand = TorchModel(model=model, feature_columns=["x"], label_columns=["y"])
    with pytest.raises(Exception, match="Column 'x' has a null"):
        by_hand.transform(spark.createDataFrame([([1.0, 2.0],), ([1.0, None],)], ["x"])).collect()


def line_estimator(store, dtype="float32"):
    """An Estimator that leaves its model at y = x, and so reports the mean square of x - y as its loss."""
    import torch

    from horovod.spark.torch import TorchEstimator

    model = torch.nn.Linear(1, 1, bias=False, dtype=getattr(torch, dtype))
    torch.nn.init.ones_(model.weight)
    estimator = TorchEstimator(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.0), loss=torch.nn.MSELoss())
    return estimator.setParams(store=store, backend=one_process(), feature_cols=["x"], label_cols=["y"], verbose=0)


@inside
def test_large_integers_are_exact_or_refused(spark):
    import keras

    from horovod.spark.keras import KerasEstimator

    store, large = (
        new_store("ids"),
        spark.createDataFrame([(Decimal(2**24 + 1), 2**24)] * 2, "x decimal(20, 0), y long"),
    )
    exact = line_estimator(store, "float64").setShuffle(False).fit(large)
    assert exact.getHistory()[0]["train"]["loss"] == 1 and exact.transform(large).first().y__output == 2**24 + 1
    with pytest.raises(Exception, match="Column 'x' has the integer 16777217"):
        exact.copy().setModel(line_estimator(store).getModel()).transform(large).collect()
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    for_keras = KerasEstimator(model=model, optimizer="sgd", loss="mse", store=store, backend=one_process())
    for estimator in (line_estimator(store), for_keras):
        for features, labels in (("x", "y"), ("y", "x")):
            with pytest.raises(ValueError, match="Column 'x' has the integer 16777217"):
                estimator.setParams(feature_cols=[features], label_cols=[labels], shuffle=False).fit(large)


@inside
def test_the_folder_of_a_real_streaming_query(spark):
    store = new_store("stream")
    spark.createDataFrame([(1.0, 2.0)] * 4, ["x", "y"]).write.parquet(source := str(Path("source").absolute()))
    folder = store.get_localized_path(store.get_train_data_path())
    stream = spark.readStream.schema("x double, y double").parquet(source).writeStream.trigger(availableNow=True)
    stream.start(folder, "parquet", checkpointLocation=f"{source} progress").awaitTermination()
    spark.createDataFrame([(0.0, 9.0)], ["x", "y"]).coalesce(1).write.parquet("uncommitted")
    shutil.copy(next(Path("uncommitted").glob("*.parquet")), folder)
    assert spark.read.parquet(folder).count() == 4
    assert line_estimator(store).fit_on_parquet().getHistory()[0]["train"]["loss"] == 1


@inside
def test_lightning_resumes_the_best_of_several_kept_checkpoints(spark):
    import lightning
    import torch

    from horovod.spark.lightning import TorchEstimator

    class Counting(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.line = torch.nn.Linear(1, 1)
            self.register_buffer("epochs", torch.zeros(()))

        def training_step(self, batch):
            self.epochs += 1
            self.log("score", -self.epochs, batch_size=1)
            return self.line(batch["x"][:, None]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    df = spark.createDataFrame([(1.0, 1.0)] * 2, ["x", "y"])
    for name, options in {"best": {"monitor": "score", "save_top_k": 3}, "all": {"save_top_k": -1}}.items():
        estimator = TorchEstimator(model=Counting(), store=new_store(name), backend=one_process(), run_id="run")
        estimator.setParams(feature_cols=["x"], label_cols=["y"], verbose=0, log_every_n_steps=1)
        for epochs, total in (3, 3), (1, 4):
            estimator.setParams(epochs=epochs, callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(**options)])
            assert estimator.fit(df).getModel().epochs == total
        store = estimator.getStore()
        logs = [store.read(f"{store.get_logs_path('run')}/version_{number}/metrics.csv") for number in (0, 1)]
        assert [len(log.splitlines()) for log in logs] == [1 + 3, 1 + 1]
    kind = lightning.pytorch.callbacks.ModelCheckpoint
    estimator.setParams(run_id="several", epochs=3, callbacks=[kind(), kind(monitor="score", mode="max")])
    assert estimator.fit(df).getModel().epochs == 1


@inside
def test_keras_with_a_loss_scale_and_fits_that_would_lose_training(spark):
    import keras

    from horovod.spark.keras import KerasEstimator

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    model.compile(keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.1)), "mse")
    estimator = KerasEstimator(model=model, store=new_store("scaled"), backend=one_process(), verbose=0)
    estimator.setParams(feature_cols=["x"], label_cols=["y"], run_id="run")
    df = spark.createDataFrame([(1.0, 1.0)] * 2, ["x", "y"])
    assert estimator.fit(df).getModel().get_weights()[0].item() == pytest.approx(0.2)
    saver = keras.callbacks.ModelCheckpoint("own.weights.h5", save_weights_only=True)
    with pytest.raises(ValueError, match="save_weights_only=False, as before"):
        estimator.setParams(checkpoint_callback=saver).fit(df)
    with pytest.raises(ValueError, match="would never take a step"):
        estimator.setParams(backward_passes_per_step=2).fit(df)


@inside
def test_keras_dicts_are_matched_by_name(spark):
    import keras

    from horovod.spark.keras import KerasEstimator, KerasModel

    def scaling(name=None):
        return keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", name=name)

    class Subclassed(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.for_price, self.for_age = scaling(), scaling()

        def call(self, inputs):
            return {"price": self.for_price(inputs[0][:, None]), "age": self.for_age(inputs[1][:, None])}

    df = spark.createDataFrame([(1.0, 2.0, 10.0, -10.0, 1.0)] * 2, ["size", "rings", "price", "age", "weight"])
    estimator = KerasEstimator(store=new_store("dicts"), backend=one_process(), optimizer=keras.optimizers.SGD(0.1))
    estimator.setParams(feature_cols=["size", "rings"], label_cols=["price", "age"], sample_weight_col="weight")
    estimator.setParams(loss=["mse", "mae"], loss_weights=[1.0, 3.0], metrics=["mae", "mse"], shuffle=False, verbose=0)
    inputs = {name: keras.Input((1,), name=name) for name in ("size", "rings")}
    outputs = {"price": scaling("price")(inputs["size"]), "age": scaling("age")(inputs["rings"])}
    (subclassed := Subclassed())((np.ones(1), np.ones(1)))
    for model in (subclassed, keras.Model(inputs, outputs)):
        trained = estimator.setParams(model=model, custom_objects={"Subclassed": Subclassed}).fit(df)
        # The one step takes the weights to 0.1 * 2 * 10 * size and to -0.1 * 3 * rings.
        assert trained.transform(df).first()[-2:] == pytest.approx((2, -1.2))
        assert trained.getHistory()["price_mae"] == [10] and trained.getHistory()["age_mse"] == [100]

    columns = {"feature_columns": ["size", "rings"], "label_columns": ["price", "age"]}
    assert KerasModel(model=trained.getModel(), **columns).transform(df).first()[-2:] == pytest.approx((2, -1.2))
    # Where fit() noted no keys, it gave `size` to the input "rings", and trained the output "age" on `price`.
    assert trained.setParams(_keys=None).transform(df).first()[-2:] == pytest.approx((-0.6, 4))

    for words, model in (
        ("label_cols .* matched by name", keras.Model(inputs, {"b": outputs["price"], "a": outputs["age"]})),
        ("label_cols .* matched by position", keras.Model(inputs, [outputs["age"], outputs["price"]])),
        ("feature_cols .* matched by position", keras.Model([inputs["rings"], inputs["size"]], outputs)),
        ("label_cols cannot be matched with nested", keras.Model(inputs, {"both": list(outputs.values())})),
    ):
        with pytest.raises(ValueError, match=words):
            estimator.setModel(model).fit(df)


@pytest.mark.slow
@inside
def test_the_example(_):
    import runpy

    from sealed import EXAMPLES

    with mock.patch.object(sys, "argv", ["spark_estimator.py", "--epochs", "3"]):
        assert runpy.run_path(str(EXAMPLES / "spark_estimator.py"), run_name="__main__")["accuracy"] > 0.8
