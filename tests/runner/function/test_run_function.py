"""horovod.run."""

import asyncio
import contextlib
import importlib
import io
import os
import pickle
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy
import pytest

import horovod
from horovod._control.rpc.wire import MAX_MESSAGE_BYTES

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def rank():
    return int(os.environ["HOROVOD_RANK"])


def test_closures_and_results_larger_than_a_message():
    large = os.urandom(MAX_MESSAGE_BYTES + 1)

    def work(pause, *, tag):
        time.sleep(pause * (1 - rank()))
        return rank(), tag, large

    assert horovod.run(work, (0.2,), {"tag": "t"}, np=2, min_np=1, max_np=2) == [(0, "t", large), (1, "t", large)]


def test_a_minimum_needs_no_num_proc():
    assert horovod.run(rank, min_num_proc=numpy.int64(2), host_discovery_script="echo localhost:2") == [0, 1]


def test_workers_get_the_callers_search_path(tmp_path, monkeypatch):
    (tmp_path / "users_module.py").write_text("def answer(): return 42")
    monkeypatch.syspath_prepend(tmp_path)
    assert horovod.run(importlib.import_module("users_module").answer) == [42]


def test_from_a_notebook():
    async def cell():
        return horovod.run(lambda: print("é", rank()), num_proc=2)

    with contextlib.redirect_stdout(io.StringIO()) as shown, ThreadPoolExecutor() as pool:
        assert pool.submit(asyncio.run, cell()).result() == [None, None]
    assert sorted(shown.getvalue().splitlines()) == ["[0]<stdout>:é 0", "[1]<stdout>:é 1"]


class BadRow(Exception):
    def __init__(self, row, file):
        super().__init__(f"row {row} of {file}")
        self.row = row


@pytest.mark.parametrize(
    ("make", "kind", "attributes"),
    [
        (lambda: KeyError("row 7"), KeyError, {"args": ("row 7",)}),
        (lambda: OSError(2, "row 7"), FileNotFoundError, {"errno": 2}),
        (lambda: BadRow(7, "data"), BadRow, {"row": 7}),
        (lambda: ValueError("row 7", threading.Lock()), ValueError, {}),
        (lambda: SystemExit("row 7"), RuntimeError, {}),
    ],
)
def test_the_workers_own_error_is_raised(make, kind, attributes):
    def broken():
        if rank() == 1:
            raise make()

    with pytest.raises(kind, match=r"(?s)rank 1 on .*row 7.*Traceback.*in broken") as caught:
        horovod.run(broken, num_proc=2)
    assert isinstance(caught.value, RuntimeError)
    assert {name: getattr(caught.value, name) for name in attributes} == attributes
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(("code", "words"), [(3, "exited with code 3"), (0, "exited before its function returned")])
def test_a_worker_that_vanishes(code, words):
    with pytest.raises(RuntimeError, match=f"rank 0 on .* {words}"):
        horovod.run(lambda: os._exit(code))


@pytest.mark.parametrize(
    ("options", "words"),
    [({"func": 3}, "needs a function"), ({"args": [threading.Lock()]}, "cannot send"), ({"np": 0}, "1 or more")],
)
def test_bad_input(options, words):
    with pytest.raises(ValueError, match=words):
        horovod.run(**{"func": print, **options})


def test_run_is_no_package():
    with pytest.raises(ImportError):
        importlib.import_module("horovod.run.runner")


@pytest.mark.parametrize(
    ("place", "words"),
    [
        ("closure", r"the variable 'lock' that train\(\) uses"),
        ("helper", r"attribute 'lock' of the variable 'config' that helper\(\) uses"),
        ("argument", r"item 'guard' of kwargs\['options'\]"),
    ],
)
def test_what_cannot_be_pickled_is_named(place, words):
    lock = threading.Lock()
    config = types.SimpleNamespace(rate=1, lock=lock)

    def train():
        return lock

    def helper():
        return config

    function, kwargs = {
        "closure": (train, {}),
        "helper": (lambda: helper(), {}),
        "argument": (dict, {"options": {"guard": lock}}),
    }[place]
    with pytest.raises(ValueError, match=f"cannot send {words} to the workers"):
        horovod.run(function, kwargs=kwargs)
