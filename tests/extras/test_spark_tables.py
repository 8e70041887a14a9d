"""Reading Parquet for the Spark Estimators, and their stores. None of this needs Spark to run."""

import decimal
import itertools
import json
import pickle
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from horovod.common.exceptions import ArgumentError
from horovod.spark._tables import Shard, open_table, to_array
from horovod.spark.common.store import DBFSLocalStore, FilesystemStore, HDFSStore, Store

ODD_NAME = "a b.`c'\""
VECTOR = pa.struct(
    [("type", pa.int8()), ("size", pa.int32()), ("indices", pa.list_(pa.int32())), ("values", pa.list_(pa.float64()))]
)


def numbered_table(folder, group_sizes, transform=None):
    """A table whose rows count from 0, in two files with row groups of these sizes."""
    schema, start = pa.schema([(ODD_NAME, pa.int64()), ("twice", pa.list_(pa.float32()))]), 0
    with pq.ParquetWriter(f"{folder}/0", schema) as first, pq.ParquetWriter(f"{folder}/1", schema) as second:
        for number, size in enumerate(group_sizes):
            rows, start = list(range(start, start + size)), start + size
            writer = first if number < len(group_sizes) / 2 else second
            writer.write_table(pa.table([rows, [[row, row] for row in rows]], schema))
    Path(folder, "_SUCCESS").touch()
    return open_table(Store.create(folder), folder, schema.names, transform)


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([0, 1, 2, 7, 60]), min_size=1, max_size=6),
    st.integers(1, 5),
    st.integers(1, 9),
    st.none() | st.integers(0, 9),
    st.none() | st.integers(1, 20),
)
def test_every_row_is_read_once_an_epoch_in_as_many_steps_on_each_rank(groups, size, batch_size, seed, buffer):
    with tempfile.TemporaryDirectory() as folder:
        table = numbered_table(folder, [size, *groups])
        shards = [Shard(table, rank, size, batch_size, seed, buffer) for rank in range(size)]
        for epoch in range(2):
            batches = [list(shard.epoch(epoch)) for shard in shards]
            assert len(set(map(len, batches))) == 1
            rows = np.concatenate([batch[ODD_NAME] for batch in itertools.chain(*batches)]).tolist()
            assert (rows if seed is None else sorted(rows)) == list(range(table.rows))
            for batch in itertools.chain(*batches):
                assert 1 <= len(batch[ODD_NAME]) <= batch_size + 2 and (batch[ODD_NAME] == batch["twice"].T).all()
            assert shards[0].batch(epoch, shards[0].steps - 1)[ODD_NAME].tolist() == batches[0][-1][ODD_NAME].tolist()


def test_epochs_differ_in_order_and_short_epochs_go_on_through_the_table(tmp_path):
    table = numbered_table(str(tmp_path), [10, 10])
    shard = Shard(table, 0, 1, 20, seed=0)
    assert shard.batch(0, 0)[ODD_NAME].tolist() != shard.batch(1, 0)[ODD_NAME].tolist()
    shard = Shard(table, 0, 1, 5, steps=3)
    assert [batch[ODD_NAME][0] for epoch in range(2) for batch in shard.epoch(epoch)] == [0, 5, 10, 15, 0, 5]


def test_a_transformation_gets_pandas_rows_and_may_change_their_shape(tmp_path):
    table = numbered_table(str(tmp_path), [3, 4], lambda frame: frame.assign(twice=frame.twice.map(np.diag)))
    assert Shard(table, 0, 1, 7).batch(0, 0)["twice"][6].tolist() == [[6, 0], [0, 6]]
    with pytest.raises(ArgumentError, match="as many rows"):
        numbered_table(str(tmp_path), [3], lambda frame: frame[1:])


@pytest.mark.parametrize("values", [[1.0, None], [[1.0], [None]]])
def test_a_null_that_a_transformation_leaves_is_still_found(tmp_path, values):
    pq.write_table(pa.table({"x": values}), tmp_path / "part")
    open_table(Store.create(tmp_path), str(tmp_path), ["x"], lambda frame: frame.map(np.nan_to_num)).check(None)
    with pytest.raises(ArgumentError, match="Column 'x' has a null"):
        open_table(Store.create(tmp_path), str(tmp_path), ["x"], lambda frame: frame).check(None)


def test_dense_and_sparse_vectors_may_share_a_column():
    rows = [(1, None, None, [1, 2, 3]), (0, 3, [0, 2], [4, 5]), (0, 3, [], []), (1, None, None, [6, 7, 8])]
    vectors = pa.array(rows, VECTOR)
    assert to_array(vectors, "v").tolist() == [[1, 2, 3], [4, 0, 5], [0, 0, 0], [6, 7, 8]]
    assert to_array(vectors[1:3], "v").tolist() == [[4, 0, 5], [0, 0, 0]]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (pa.array([1, None]), "has a null"),
        (pa.array([[1], [None]]), "has a null"),
        (pa.array([(0, 3, [], []), None], VECTOR), "has a null"),
        (pa.array([[1], [1, 2]]), r"is ragged: it has rows of shape \[1\] and of shape \[2\]"),
        (pa.array([[[1], [2]], [[3], [4, 5]]]), "is ragged"),
        (pa.array([(0, 3, [], []), (1, None, None, [1])], VECTOR), "is ragged"),
        (pa.array(["a", "b"]), "has type string"),
    ],
)
@pytest.mark.parametrize("group_size", [1, 2])
def test_an_unusable_row_is_found_before_training(tmp_path, values, words, group_size):
    pq.write_table(pa.table({"x y": values}), tmp_path / "part", row_group_size=group_size)
    with pytest.raises(ArgumentError, match=f"Column 'x y' {words}"):
        open_table(Store.create(tmp_path), str(tmp_path), ["x y"], None).check(None)


def test_files_that_do_not_fit_are_named(tmp_path):
    pq.write_table(pa.table({"x": [1]}), tmp_path / "part")
    with pytest.raises(ArgumentError, match=r"part has no column 'y'. Its columns are \['x'\]"):
        open_table(Store.create(tmp_path), str(tmp_path), ["y"], None)
    (tmp_path / "notes.txt").write_text("not a table")
    with pytest.raises(ArgumentError, match=r"notes\.txt is not a Parquet file"):
        open_table(Store.create(tmp_path), str(tmp_path), ["x"], None)


def write_value(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"x": [value]}), path)
    return path


def values_in(folder):
    table = open_table(Store.create(folder), str(folder), ["x"], None)
    return sorted(value for batch in Shard(table, 0, 1, 10).epoch(0) for value in batch["x"].tolist())


def commit(folder, batch, *paths):
    entries = [json.dumps({"path": path.as_uri(), "isDir": False, "action": "add"}) for path in paths]
    (folder / "_spark_metadata").mkdir(exist_ok=True)
    (folder / "_spark_metadata" / batch).write_text("\n".join(["v1", *entries]))


def test_hidden_files_are_those_that_spark_hides(tmp_path):
    for value, name in enumerate(["a", "_day=1/b", "_temporary/c", ".d", "e._COPYING_", "_temporary/_delta_log/f"]):
        write_value(tmp_path / name, value)
    assert values_in(tmp_path) == [0, 1]


def test_only_the_files_that_a_streaming_query_committed_are_read(tmp_path):
    folder = tmp_path / "all" / "a table"
    expired, kept, later, _ = (write_value(folder / f"day={value % 2}" / str(value), value) for value in range(4))
    commit(folder, "8", expired)
    commit(folder, "9.compact", kept)
    commit(folder, "10", later)
    commit(folder, ".11.tmp", expired)
    write_value(folder.parent / "beside", 4)
    assert (values_in(folder), values_in(folder / "day=1"), values_in(folder.parent)) == ([1, 2], [1], [1, 2, 4])

    commit(folder, "12")
    with pytest.raises(ArgumentError, match="lacks batch 11"):
        values_in(folder)
    for words, path in (("which does not exist", folder / "lost"), ("in another folder", folder.parent / "beside")):
        commit(folder, "11", path)
        with pytest.raises(ArgumentError, match=f"_spark_metadata lists .*{words}"):
            values_in(folder)
    for text in ("", "v2", 'v1\n{"path": '):
        (folder / "_spark_metadata" / "11").write_text(text)
        with pytest.raises(ArgumentError, match="11 is damaged"):
            values_in(folder)


@pytest.mark.parametrize("log", ["_delta_log", ".hoodie"])
@pytest.mark.parametrize("opened", [".", "table", "table/day=1"])
def test_a_table_whose_log_only_spark_can_read_is_refused(tmp_path, log, opened):
    write_value(tmp_path / "table/day=1/part", 1)
    write_value(tmp_path / "table" / log / "checkpoint", 2)
    with pytest.raises(ArgumentError, match=f"table/{log} says which rows.*fit"):
        values_in(tmp_path / opened)


def test_a_page_that_fails_its_checksum_is_found_before_training(tmp_path):
    options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True, "row_group_size": 500}
    pq.write_table(pa.table({"x": np.arange(1000.0)}), path := tmp_path / "part", **options)
    assert values_in(tmp_path) == list(range(1000))
    path.write_bytes(path.read_bytes().replace(np.float64(700).tobytes(), np.float64(-1).tobytes()))
    with pytest.raises(ArgumentError, match=r"Row group 1 of .*part cannot be read .*checksum"):
        open_table(Store.create(tmp_path), str(tmp_path), ["x"], None).check(None)


def test_a_long_footer_is_parsed_once_and_is_not_sent_to_the_ranks(tmp_path):
    table = numbered_table(str(tmp_path), [1] * 40)
    sent = pickle.dumps(table)
    table = pickle.loads(sent)
    with mock.patch.object(pq, "ParquetFile", wraps=pq.ParquetFile) as opened:
        for epoch in range(2):
            assert sorted(Shard(table, 0, 1, 40, seed=0).batch(epoch, 0)[ODD_NAME]) == list(range(40))
    assert sum(call.kwargs["metadata"] is None for call in opened.call_args_list) == 2  # one for each file
    assert len(pickle.dumps(table)) < 1.1 * len(sent) < (tmp_path / "0").stat().st_size


@pytest.mark.parametrize(
    ("dtype", "largest", "kind"),
    [
        ("float32", 2**24, pa.int32()),
        ("float32", 2**24, pa.uint32()),
        ("float32", -(2**24), pa.list_(pa.int64())),
        ("float32", 2**24, pa.decimal128(38, 0)),
        ("float64", 2**53, pa.int64()),
        ("bfloat16", 2**8, pa.int16()),
        ("int32", 2**31 - 1, pa.int64()),
    ],
)
def test_integers_that_the_models_type_would_change_are_found_before_training(tmp_path, dtype, largest, kind):
    def check(value):
        values = [[0], [value]] if pa.types.is_list(kind) else [0, value]
        pq.write_table(pa.table({"x": pa.array(values, kind)}), tmp_path / "part", row_group_size=1)
        open_table(Store.create(tmp_path), str(tmp_path), ["x"], None).check(None, {"x": dtype})

    check(largest)
    beyond = largest + np.sign(largest).item()
    with pytest.raises(ArgumentError, match=f"Column 'x' has the integer {beyond}, .* as {dtype}"):
        check(beyond)


def test_decimals_without_a_fraction_stay_exact():
    assert to_array(pa.array([decimal.Decimal(2**60 + 1)]), "x").tolist() == [2**60 + 1]
    assert to_array(pa.array([decimal.Decimal("1.5")]), "x").tolist() == [1.5]
    with pytest.raises(ArgumentError, match="Column 'x' has an integer that int64 cannot hold"):
        to_array(pa.array([decimal.Decimal(2**63)]), "x")


def test_stores_give_urls_and_read_them(tmp_path):
    store = Store.create(tmp_path / "a b%20[c]", runs_path=str(tmp_path / "runs"))
    assert type(store) is FilesystemStore and store.get_run_path("x") == f"file://{tmp_path}/runs/x"
    store.write_text(url := store.get_train_data_path(3), "text")
    assert (tmp_path / "a b%20[c]/intermediate_train_data.3").read_text() == "text" and store.read(url) == b"text"
    assert store.exists(url) and not store.is_parquet_dataset(url) and not store.exists(store.get_val_data_path())
    assert Store.create(tmp_path, save_runs=False).get_checkpoint_path("x") is None
    store = Store.create("dbfs:/x")
    assert type(store) is DBFSLocalStore and store.get_runs_path() == "file:///dbfs/x/runs"
    assert Store.create("hdfs://node:8020/x").get_runs_path() == "hdfs://node:8020/x/runs"
    assert HDFSStore("/x", host="node", port=1, val_path="/y").get_val_data_path() == "hdfs://node:1/y"
