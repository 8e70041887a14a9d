"""Which file the coordinator writes a timeline to."""

import contextlib
import json
from pathlib import Path

import pytest

from horovod._control import Credentials
from horovod._control.coordinator import Coordinator
from horovod._control.rpc import Client, for_at_most


@pytest.fixture
def coordinator(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with contextlib.closing(Coordinator("secret")) as coordinator:
        yield coordinator


def record(coordinator, worker, name, path, marks=False):
    """Ask for a timeline as this worker, and send one event. Return the problem, or else the substitute, if any."""
    client = Client(Credentials(coordinator.host, coordinator.port, "secret", "job"), worker)
    keep_waiting = for_at_most(20)
    if marks:
        path.with_name(client.ask("trace_marker", keep_waiting, name=name)).touch()
    problem = client.ask("trace_open", keep_waiting, name=name, path=str(path), marks_cycles=False)
    return problem or client.ask("trace", keep_waiting, path=str(path), events=[{"pid": worker}])


def workers_in(path):
    return [event["pid"] for event in json.loads(Path(path).read_text())[1:]]


def test_a_path_is_written_only_once_a_worker_shows_that_it_could_write_there(coordinator, tmp_path):
    (path := tmp_path / "precious").write_text("precious")
    substitute = record(coordinator, 1, "precious", path)
    assert path.read_text() == "precious" and workers_in(substitute) == [1]
    assert record(coordinator, 0, "precious", path, marks=True) is None
    assert record(coordinator, 2, "precious", path) is None
    assert workers_in(path) == [1, 0, 2] and not Path(substitute).exists()


def test_the_launchers_own_name_is_resolved_on_its_host(coordinator, tmp_path):
    coordinator.allow_timeline("trace.json")
    for worker in range(2):
        assert record(coordinator, worker, "trace.json", tmp_path / f"elsewhere{worker}") is None
    assert [path.name for path in tmp_path.iterdir()] == ["trace.json"] and workers_in("trace.json") == [0, 1]


def test_a_link_is_not_followed(coordinator, tmp_path):
    (tmp_path / "precious").write_text("precious")
    (link := tmp_path / "link").symlink_to("precious")
    assert "symbolic link" in record(coordinator, 0, "link", link, marks=True)
    assert link.read_text() == "precious"
