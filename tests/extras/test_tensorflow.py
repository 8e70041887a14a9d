from unittest import mock

import numpy as np
import pytest
from keras_jobs import IS_RANK, KERAS2, TENSORFLOW, keras_environment  # noqa: F401
from numpy.testing import assert_allclose, assert_array_equal

from horovod.common.exceptions import MismatchError
from ranks import on_ranks

if IS_RANK:
    import tensorflow as tf
    from tensorflow.python.eager import context

    import horovod.tensorflow as hvd

pytestmark = pytest.mark.usefixtures("keras_environment")
both_ways = pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])


def maybe_traced(traced):
    return tf.function if traced else lambda function: function


@both_ways
@on_ranks(TENSORFLOW)
def test_collectives(traced):
    rank = hvd.rank()

    @maybe_traced(traced)
    def run(x):
        slices = tf.IndexedSlices(x[:1], tf.constant([rank]), tf.constant([2, 2]))
        return {
            "sum": hvd.allreduce(x, op=hvd.Sum),
            "max": hvd.grouped_allreduce([x, x[0, 0]], op=hvd.Max)[1],
            "gathered": hvd.allgather(x[: rank + 1]),
            "root": hvd.broadcast(x, 1),
            "swapped": hvd.alltoall(x, [rank, 2 - rank])[0],
            "share": hvd.reducescatter(x, op=hvd.Sum),
            "sparse": tf.convert_to_tensor(hvd.allreduce(slices, op=hvd.Sum)),
            "job": tf.stack([hvd.rank_op(), hvd.size_op(), hvd.process_set_included_op(7)]),
        }

    a, b = np.array([[1, 2], [3, 4]]), np.array([[5, 6], [7, 8]])
    expected = {"sum": a + b, "max": 5, "gathered": [a[0], *b], "root": b, "swapped": [b[:1], [*a, b[1]]][rank]}
    expected |= {"share": (a + b)[rank:][:1], "sparse": [a[0], b[0]], "job": [rank, 2, -2]}
    for dtype in (tf.float32, tf.bfloat16, tf.int64):
        x = tf.cast([a, b][rank], dtype)
        for name, value in run(x).items():
            assert_array_equal(tf.cast(value, tf.int32), expected[name], name)
        assert_array_equal(tf.cast(x, tf.int32), [a, b][rank])


@both_ways
@on_ranks(TENSORFLOW)
def test_gradients_of_collectives(traced):
    rank, x = hvd.rank(), tf.fill([2], 2.0 + hvd.rank())
    cases = [
        (hvd.allreduce, [1.5, 1.5]),
        (lambda x: hvd.allreduce(x, op=hvd.Max), [3 * rank] * 2),
        (lambda x: hvd.allgather(x[: rank + 1]), [1.5, 1.5 * rank]),
        (lambda x: hvd.broadcast(x, 1), [1.5 * rank] * 2),
        (hvd.alltoall, [1, 2]),
        (lambda x: hvd.reducescatter(x, op=hvd.Sum), [2, 4]),
    ]
    for collective, expected in cases:
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(maybe_traced(traced)(collective)(x)) * (rank + 1)
        assert_allclose(tape.gradient(loss, x), expected)


@on_ranks(TENSORFLOW)
def test_independent_collectives_keep_their_order():
    """Each rank has a different one ready first, in the forward graph, its gradient, and nested functions."""
    own = [tf.Variable(1.0) for _ in range(4)]
    nested = [tf.function(lambda x, each=each: hvd.allreduce(x * each)) for each in own]

    def late(x, at):
        return x + 1e-20 * tf.reduce_sum(tf.sin(x * tf.ones(300_000 if at % 2 == hvd.rank() else 1)))

    for reducers in (nested, [hvd.allreduce] * 4):

        @tf.function
        def branches(xs, reducers=reducers):
            return [late(reducers[at](late(x, at)), at + 1) for at, x in enumerate(xs)]

        xs = [tf.constant(0.1 * at) for at in range(4)]
        with tf.GradientTape() as tape:
            tape.watch(xs)
            ys = branches(xs)
            loss = sum(at * y for at, y in enumerate(ys))
        assert_allclose(ys, xs, atol=1e-4)
        assert_allclose(tape.gradient(loss, xs), range(4), atol=1e-3)


@pytest.mark.parametrize("flow", ["branch", "loop", "both"])
@on_ranks(TENSORFLOW)
def test_gradients_through_control_flow(flow):
    def twice(x):
        return hvd.allreduce(x * 2)

    def branch(x):
        return tf.cond(x > 0, lambda: twice(x), lambda: x)

    def loop(body):
        return lambda x: tf.while_loop(lambda _: True, lambda x: [body(x)], [x], maximum_iterations=2)[0]

    function, slope = {"branch": (branch, 2), "loop": (loop(twice), 4), "both": (loop(branch), 4)}[flow]
    x = tf.constant(1.0 + hvd.rank())
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.function(function)(x)
    assert (float(y), float(tape.gradient(y, x))) == (1.5 * slope, slope)


@on_ranks(TENSORFLOW)
def test_gradients_in_different_orders_are_refused():
    @tf.function
    def gradients(xs):
        ys = [hvd.allreduce(x) for x in xs]
        ys[hvd.rank()] = tf.sin(tf.sin(tf.sin(ys[hvd.rank()])))
        return tf.gradients(ys[0] + ys[1], xs)

    with pytest.raises(tf.errors.UnknownError, match="same structure"):
        gradients([tf.constant(1.0), tf.constant(2.0)])


@pytest.mark.parametrize("compression", ["none", "fp16"])
@both_ways
@on_ranks(TENSORFLOW)
def test_a_tape_gives_the_weights_of_one_process(traced, compression):
    random = np.random.default_rng(0)
    ids, targets = random.integers(5, size=8), random.normal(size=(8, 1)).astype("float32")
    start = [random.normal(size=shape).astype("float32") for shape in [(5, 3), (3, 1), (2,)]]

    def train(rows, wrap, weights):
        optimizer = tf.keras.optimizers.SGD(0.1, momentum=0.9)

        @maybe_traced(traced)
        def step():
            with wrap(tf.GradientTape()) as tape:
                loss = tf.reduce_mean((tf.gather(weights[0], ids[rows]) @ weights[1] - targets[rows]) ** 2)
            gradients = tape.gradient(loss, {"used": weights[:2], "unused": weights[2]})
            assert gradients["unused"] is None and isinstance(gradients["used"][0], tf.IndexedSlices)
            optimizer.apply_gradients(zip(gradients["used"], weights[:2], strict=True))

        for _ in range(3):
            step()
        return weights

    weights = [tf.Variable(each + hvd.rank()) for each in start]
    maybe_traced(traced)(hvd.broadcast_variables)(weights, root_rank=0)
    chosen = getattr(hvd.Compression, compression)
    train(slice(hvd.rank(), None, 2), lambda tape: hvd.DistributedGradientTape(tape, compression=chosen), weights)
    alone = train(slice(None), lambda tape: tape, [tf.Variable(each) for each in start])
    for ours, expected in zip(weights, alone, strict=True):
        assert_allclose(ours, expected, atol=1e-5 if compression == "none" else 5e-3)


@on_ranks(TENSORFLOW)
def test_a_gradient_that_one_rank_lacks():
    a, b = tf.Variable(1.0), tf.Variable(1.0, name="lonely")

    def gradients():
        with tf.GradientTape() as tape:
            loss = a * 2 + (b * 4 if hvd.rank() else 0)
        return hvd.DistributedGradientTape(tape).gradient(loss, [a, b])

    assert_allclose(gradients(), [2, 2])
    with pytest.raises(tf.errors.UnknownError, match="gradient of lonely:0 is None"):
        tf.function(gradients)()


@both_ways
@on_ranks(TENSORFLOW)
def test_small_gradients_that_travel_as_one(traced):
    @maybe_traced(traced)
    def gradients(weights, op=hvd.Average):
        with tf.GradientTape() as tape:
            losses = [each * each for each in weights]
        return hvd.DistributedGradientTape(tape, op=op).gradient(losses, weights)

    random = np.random.default_rng(hvd.rank())
    forms = [((2, 3), "float32"), ((), "float64"), ((200, 200), "float32"), ((0,), "float32"), ((5,), "float32")]
    weights = [tf.Variable(random.normal(size=shape).astype(dtype)) for shape, dtype in forms]
    for op in (hvd.Average, hvd.Adasum):
        for ours, weight in zip(gradients(weights, op), weights, strict=True):
            assert_allclose(ours, hvd.allreduce(2 * weight, op=op), atol=1e-6, strict=True)
    turned = tf.Variable(tf.ones([2, 3] if hvd.rank() else [3, 2]), name="turned")
    with pytest.raises(tf.errors.OpError, match=r"turned:0 is float32 of shape \(3, 2\)"):
        gradients([weights[0], turned])


def one_thread_session():
    config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=1, use_per_session_threads=True)
    return tf.compat.v1.Session(config=config)


@on_ranks(TENSORFLOW)
def test_an_explicit_graph_pairs_ops_by_name():
    """The ranks build the named ones in opposite orders, and each has one thread to run them all."""
    rank, first = hvd.rank(), hvd.add_process_set([0])
    with tf.Graph().as_default(), one_thread_session() as session:
        if rank == 0:
            assert session.run(hvd.allreduce(5.0, process_set=first)) == 5
        hvd.allreduce(0.0)  # never run
        unnamed = [hvd.allreduce(float(at + rank)) for at in range(8)]
        named = {at: hvd.allreduce(at, op=hvd.Sum, name=f"n{at}") for at in range(8)[:: 1 - 2 * rank]}
        for _ in range(3):
            assert session.run([unnamed, named]) == [[at + 0.5 for at in range(8)], {at: 2 * at for at in range(8)}]
        with pytest.raises(tf.errors.UnknownError, match=r"shape is \[1\] on rank 0"):
            session.run(hvd.allreduce(tf.ones(1 + rank)))
        last = hvd.allreduce(4.0)
        assert not rank or session.run(last) == 2
        assert session.run(hvd.join()) == 1
    hvd.remove_process_set(first)


@on_ranks(TENSORFLOW)
def test_an_explicit_graph_gives_the_eager_results():
    def results(x):
        slices = tf.IndexedSlices(x[:1], [hvd.rank_op()], tf.constant([2]))
        ys = [hvd.allreduce(x), hvd.allreduce(x, op=hvd.Max), hvd.allgather(x[: hvd.rank() + 1]), hvd.broadcast(x, 1)]
        return [*ys, hvd.alltoall(x), hvd.reducescatter(x), tf.convert_to_tensor(hvd.allreduce(slices))]

    start = [1.0 + hvd.rank(), 5.0 - hvd.rank()]
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x := tf.constant(start))
        ys = [y * y for y in results(x)]
    expected = [*ys, *(tape.gradient(y, x) for y in ys)]
    with tf.Graph().as_default(), one_thread_session() as session:
        x = tf.constant(start)
        ys = [y * y for y in results(x)]
        for ours, eager in zip(session.run([*ys, *(tf.gradients(y, x)[0] for y in ys)]), expected, strict=True):
            assert_allclose(ours, eager.numpy())
        variable = tf.Variable(start)
        session.run(variable.initializer)
        session.run(hvd.broadcast_([variable], 1))
        assert_array_equal(session.run(variable), [2, 4])
        assert hvd.allgather_object(hvd.rank()) == [0, 1]


@on_ranks(TENSORFLOW)
def test_local_layers_process_sets_and_join():
    rank, shared, layer = hvd.rank(), tf.Variable(1.0), tf.keras.layers.Dense(1, use_bias=False)
    layer.build((None, 1))

    def gradients(**options):
        with tf.GradientTape() as tape:
            loss = shared * (rank + 1) + layer(tf.fill([1, 1], rank + 1.0))
        tape = hvd.PartialDistributedGradientTape(tape, local_layers=layer, **options)
        local, rest = tape.get_local_and_global_gradients(loss, [shared, layer.kernel])
        return float(rest[0][1]), local[0][1].numpy().item()

    assert gradients() == (1.5, (rank + 1) / 2)
    first = hvd.add_process_set([0])
    assert gradients(process_set=first) == (rank + 1, rank + 1)
    hvd.remove_process_set(first)
    if rank:
        assert gradients(scale_local_gradients=False) == (1, 2)
    assert int(tf.function(hvd.join)()) == 1


@pytest.mark.parametrize("loop", ["eager", "traced", "fit"])
@on_ranks(TENSORFLOW, KERAS2)
def test_join_leaves_every_rank_with_the_final_variables_and_optimizer_state(loop):
    from horovod._keras.variables import variables_of

    rows = np.random.default_rng(0).normal(size=(4, 2)).astype("float32")

    def trained(wrap, scales):
        """Each row is a step, and its loss has that step's scale."""
        tf.keras.utils.set_random_seed(0)
        model = tf.keras.Sequential([tf.keras.Input([2]), tf.keras.layers.Dense(1)])
        optimizer = wrap(tf.keras.optimizers.Adam(0.1))
        x, scales = rows[: len(scales)], np.array(scales, "float32")

        @maybe_traced(loop == "traced")
        def step(row, scale):
            with tf.GradientTape() as tape:
                loss = scale * tf.reduce_mean((model(row[None]) - 1) ** 2)
            gradients = tape.gradient(loss, model.trainable_variables)
            optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

        if loop == "fit":
            model.compile(optimizer, "mse")
            model.fit(x, np.ones((len(x), 1)), sample_weight=scales, batch_size=1, shuffle=False, verbose=0)
        else:
            for row, scale in zip(x, scales, strict=True):
                step(tf.constant(row), tf.constant(scale))
        return model, optimizer

    model, optimizer = trained(hvd.DistributedOptimizer, [1] * (4 if hvd.rank() else 2))
    assert int(hvd.join()) == 1
    alone, its_optimizer = trained(lambda optimizer: optimizer, [1, 1, 0.5, 0.5])  # A joined rank adds zeros.
    ours = [variable.numpy() for variable in [*model.variables, *variables_of(optimizer)]]
    for value, expected in zip(ours, [*alone.variables, *variables_of(its_optimizer)], strict=True):
        assert_allclose(value, expected.numpy(), atol=1e-6)
    np.testing.assert_equal(*hvd.allgather_object(ours))


@on_ranks(TENSORFLOW)
def test_sparse_gradients_beside_a_joined_rank_name_the_option_that_works():
    table = tf.Variable(tf.ones([3]))

    def gradient(**options):
        with tf.GradientTape() as tape:
            loss = tf.gather(table, [1])
        return hvd.DistributedGradientTape(tape, **options).gradient(loss, table)

    if hvd.rank() == 1:
        assert_array_equal(gradient(sparse_as_dense=True), [0, 0.5, 0])
        with pytest.raises(MismatchError, match="sparse_as_dense=True"):
            gradient()
    hvd.join()


@on_ranks(TENSORFLOW)
def test_a_state_refuses_variables_that_a_tape_trains_in_a_process_set():
    own_set = [hvd.add_process_set([rank]) for rank in range(2)]

    def step(variable):
        with tf.GradientTape() as tape:
            loss = variable * 2
        hvd.DistributedGradientTape(tape, process_set=own_set[hvd.rank()]).gradient(loss, [variable])

    before, during, outside = (tf.Variable(1.0 * hvd.rank()) for _ in range(3))
    if hvd.rank():
        step(before)
    with pytest.raises(ValueError, match=r"process set of ranks \[1\]"):
        hvd.elastic.TensorFlowState([before]).sync()
    assert float(before) == hvd.rank()
    state = hvd.elastic.TensorFlowState([during])
    hvd.elastic.run(lambda state: step(outside))(state)
    with pytest.raises(ValueError, match="Leave them out of the state"):
        hvd.elastic.run(lambda state: step(during))(state)
    for process_set in own_set:
        hvd.remove_process_set(process_set)


@both_ways
@on_ranks(TENSORFLOW, KERAS2)
def test_batch_norm_over_uneven_batches(traced):
    whole = np.random.default_rng(0).normal(50, size=(5, 2, 3)).astype("float32")
    rows = slice(2, None) if hvd.rank() else slice(2)

    def run(layer, rows):
        x = tf.constant(whole[rows])
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = maybe_traced(traced)(lambda x: layer(x, training=True))(x)
            loss = tf.reduce_sum(y**3)
        return y, tape.gradient(loss, x), layer.moving_variance.numpy()

    ours, plain = run(hvd.SyncBatchNormalization(), rows), run(tf.keras.layers.BatchNormalization(), slice(None))
    assert_allclose(ours[0], plain[0][rows], atol=1e-3)
    assert_allclose(ours[1], plain[1][rows], atol=1e-2)
    assert_allclose(ours[2], plain[2], atol=1e-5)


@on_ranks(TENSORFLOW)
def test_bad_input():
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"shape is \[1\] on rank 0") as caught:
        hvd.allreduce(tf.ones(1 + hvd.rank()))
    assert isinstance(caught.value, MismatchError) and caught.typename == "MismatchError"
    with pytest.raises(MismatchError, match="number of variables"):
        hvd.broadcast_variables([tf.Variable(1.0)] * (1 + hvd.rank()), 0)
    with pytest.raises(tf.errors.InvalidArgumentError, match="broadcast_object"):
        hvd.broadcast(tf.constant("words"), 0)
    with pytest.raises(NotImplementedError, match="jit_compile"):
        tf.function(lambda x: hvd.allreduce(x), jit_compile=True)(tf.ones(1))
    with tf.Graph().as_default():
        with pytest.raises(NotImplementedError, match="top level"):
            tf.while_loop(lambda x: x < 9, lambda x: [hvd.allreduce(x + 1)], [0.0])
        with pytest.raises(NotImplementedError, match=r"broadcast_\(\)"):
            hvd.broadcast_variables([tf.Variable(1.0)], 0)
    with context.eager_mode(), mock.patch.object(context, "default_execution_mode", context.EAGER_MODE):  # to undo it
        tf.compat.v1.disable_eager_execution()
        with pytest.raises(NotImplementedError, match="TensorFlow 1"), tf.Graph().as_default():
            hvd.allreduce(tf.ones(1))
    with pytest.raises(NotImplementedError, match="Keras optimizer"):
        hvd.DistributedOptimizer(tf.compat.v1.train.GradientDescentOptimizer(0.1))
    with pytest.raises(Exception, match="Call it outside"):
        tf.function(lambda: hvd.allgather_object(1))()
    assert hvd.allgather_object(hvd.rank()) == [0, 1]
