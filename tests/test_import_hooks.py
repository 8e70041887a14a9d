"""after_import runs its function once, and leaves the module as an ordinary import would."""

import importlib
import importlib.machinery
import importlib.util
import sys

import pytest

from horovod._import_hooks import after_import


def test_a_function_waits_for_an_import_that_succeeds(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    calls = []
    after_import("awaited", lambda: calls.append(sys.modules["awaited"].value))
    assert importlib.util.find_spec("awaited") is None

    (tmp_path / "awaited.py").write_text("1 / 0")
    importlib.invalidate_caches()
    assert importlib.util.find_spec("awaited").loader.get_source("awaited") == "1 / 0"
    with pytest.raises(ZeroDivisionError):
        importlib.import_module("awaited")
    assert calls == []

    (tmp_path / "awaited.py").write_text("value = 7")
    module = importlib.import_module("awaited")
    assert type(module.__loader__) is type(module.__spec__.loader) is importlib.machinery.SourceFileLoader
    importlib.reload(module)
    assert calls == [7]
    after_import("awaited", lambda: calls.append("at once"))
    assert calls == [7, "at once"]
    del sys.modules["awaited"]


def test_a_function_waits_for_a_module_that_is_half_imported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "slow.py").write_text(
        "from horovod._import_hooks import after_import\n"
        "seen = []\n"
        "after_import('slow', lambda: seen.append(value))\n"
        "value = 7"
    )
    after_import("slow", lambda: None)
    assert importlib.import_module("slow").seen == [7]
    del sys.modules["slow"]
