"""Time a training step of a Keras model on two ranks, beside TensorFlow's MultiWorkerMirroredStrategy on loopback.

    python benchmarks/keras_step.py
    python benchmarks/keras_step.py deep --turns 5 --seconds 3

Keras 3's fit() does not run under that strategy, so both sides take the same GradientTape step inside tf.function.
"fit" is Roundel under Model.fit, with DistributedOptimizer. The contenders share two processes and take turns. Each
figure is the median over the turns, and the ratio is the strategy's over Roundel's, so above 1 Roundel is ahead.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from figures import extract, publish

MODELS = {"deep": (40, 128), "wide": (4, 1024)}  # layers, and the width of each
BATCH = 32
Run = Callable[[int], object]  # takes that many steps


def contenders(strategy: Any, depth: int, width: int) -> dict[str, Run]:
    import keras
    import tensorflow as tf

    import horovod.tensorflow as hvd

    x, y = tf.random.normal((BATCH, width)), tf.random.normal((BATCH, width))

    def build() -> tuple[Any, Any]:
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((width,)), *(keras.layers.Dense(width, "tanh") for _ in range(depth))])
        optimizer = keras.optimizers.SGD(0.01)
        optimizer.build(model.trainable_variables)
        return model, optimizer

    def step(model: Any, optimizer: Any, wrap: Callable[[Any], Any]) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        optimizer.apply(wrap(tape).gradient(loss, model.trainable_variables), model.trainable_variables)

    def repeated(function: Callable[[], None]) -> Run:
        traced = tf.function(function)
        return lambda steps: [traced() for _ in range(steps)]

    ours, (fitted, optimizer) = build(), build()
    fitted.compile(hvd.DistributedOptimizer(optimizer), "mse")
    batches = tf.data.Dataset.from_tensors((x, y)).repeat()
    with strategy.scope():
        theirs = build()
    return {
        "roundel": repeated(lambda: step(*ours, hvd.DistributedGradientTape)),
        "strategy": repeated(lambda: strategy.run(lambda: step(*theirs, lambda tape: tape))),
        "fit": lambda steps: fitted.fit(batches, steps_per_epoch=steps, verbose=0),
    }


def work(args: argparse.Namespace) -> None:
    cluster = {"worker": [f"127.0.0.1:{port}" for port in args.ports]}
    task = {"type": "worker", "index": int(os.environ["HOROVOD_RANK"])}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    import tensorflow as tf

    import horovod.tensorflow as hvd

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    hvd.init()

    def seconds_per_step(run: Run, steps: int) -> float:
        hvd.allgather_object(None)
        start = time.perf_counter()
        run(steps)
        return max(hvd.allgather_object(time.perf_counter() - start)) / steps

    figures = {}
    for model in args.models:
        runs, steps = contenders(strategy, *MODELS[model]), {}
        for name, run in runs.items():
            run(3)
            steps[name] = max(5, round(args.seconds / seconds_per_step(run, 10)))
        samples: dict[str, list[float]] = {name: [] for name in runs}
        for turn in range(args.turns):
            first = turn % len(runs)
            for name in [*runs][first:] + [*runs][:first]:
                samples[name].append(seconds_per_step(runs[name], steps[name]))
        figures |= {f"{model} {name}": statistics.median(values) * 1000 for name, values in samples.items()}
    if hvd.rank() == 0:
        publish(figures)


def free_ports() -> list[str]:
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return [str(each.getsockname()[1]) for each in (first, second)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=" or ".join(MODELS))
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1, help="the length of a turn")
    parser.add_argument("--ports", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.models) - set(MODELS):
        parser.error(f"there is no model {unknown.pop()!r}; choose from {', '.join(MODELS)}")
    if args.ports:
        return work(args)
    command = [sys.executable, "-m", "horovod.runner", "-np", "2", sys.executable, *sys.argv, "--ports", *free_ports()]
    variables = {"KERAS_BACKEND": "tensorflow", "TF_NUM_INTRAOP_THREADS": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if (figures := extract(done.stdout)) is None:
        sys.exit(f"The job failed:\n{done.stdout}{done.stderr}")
    print(f"{'ms a step':10}{'roundel':>10}{'strategy':>10}{'ratio':>8}{'fit':>10}")
    for model in args.models:
        ours, theirs, fit = (figures[f"{model} {name}"] for name in ("roundel", "strategy", "fit"))
        print(f"{model:10}{ours:10.2f}{theirs:10.2f}{theirs / ours:8.2f}{fit:10.2f}")


if __name__ == "__main__":
    main()
