"""The page of `horovodrun --report-file`, as headless Chromium sees it."""

import collections
import html.parser
import json
import os
import shutil
import subprocess
import sys

import pytest

from horovod._control.health import Memory
from horovod._errors import ArgumentError
from horovod.runner._report import check_available, write_page
from simulated_jobs import MIB, START, SimulatedJob, all_but

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"


class Document(html.parser.HTMLParser):
    """The tags of a page, the addresses that it refers to, and the text of each section."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.addresses, self.texts = collections.Counter(), [], collections.defaultdict(str)
        self._section = "heading"
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.addresses += [value for name, value in attributes if name.endswith(("href", "src"))]
        if tag == "section":
            self._section = dict(attributes)["id"]

    def handle_data(self, data):
        self.texts[self._section] += data


@pytest.fixture
def browse(tmp_path):
    if not CHROMIUM:
        pytest.skip("needs Chromium")

    def browse(record):
        write_page(json.loads(json.dumps(record)), page := tmp_path / "run.html")
        flags = ["--headless", "--disable-gpu", *OFFLINE.split(), f"--user-data-dir={tmp_path / 'profile'}"]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []
        command = [CHROMIUM, *flags, "--dump-dom", page.as_uri()]
        document = Document(subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout)
        assert all(address.startswith(("#", "data:")) for address in document.addresses)
        return document

    return browse


def record_of(*jobs, events=(), **fields):
    events = [{"time": START + seconds, "kind": kind, "text": text} for seconds, kind, text in events]
    histories = [job.history.to_json() for job in jobs]
    record = {"version": 1, "command": "python train.py", "started": START, "exit_code": 0, "findings": ""}
    return record | {"events": events, "histories": histories} | fields


def test_the_verdict_comes_first_and_the_plots_span_resets_and_restarts(browse):
    first = SimulatedJob(3).run(20)
    second = SimulatedJob(2)
    second.now = START + 30
    second.run(10).form(2)
    second.run(20, data=all_but(2, 0, [1], 0.3), memory=lambda rank, seconds: Memory(500 * MIB, 900 * MIB))
    events = [(10, "checkpoint", "saved step 100"), (25, "restart", "attempt 2"), (40, "reset", "now 2 ranks")]
    page = browse(record_of(first, second, events=events, findings="One check found a mistake."))
    plots = ["steps", "work", "split", "host-memory", "gpu-memory"]
    assert list(page.texts) == ["heading", "verdict", *plots, "ranks", "events"] and page.tags["svg"] == len(plots)
    assert page.texts["verdict"].startswith("The others wait for rank 1 on node, whose data loader takes")
    assert "One check found a mistake." in page.texts["verdict"]
    assert all(word in page.texts["steps"] for word in ("rank 2", "checkpoint", "restart", "reset", "1:00"))
    assert all(word in page.texts["split"] for word in ("data", "computing", "transfer", "waiting"))
    assert "0:10checkpointsaved step 100" in page.texts["events"]


def test_names_stay_text(browse):
    markup, host = '</pre></title><script>alert("&amp;")</script><img src=x>', r"<b>$\x^$ 漢</b>"
    job = SimulatedJob(2, hosts=["\udcff\x00", host]).run(10, compute=all_but(2, 0.1, [1], 0.4))
    events = [(1, markup, markup), (2, "failure", f"{markup}\n" * 20)]
    page = browse(record_of(job, events=events, command=markup, findings=markup, exit_code=1))
    assert not page.tags.keys() & {"script", "img", "b"}
    assert all(markup in page.texts[section] for section in ("heading", "verdict", "events"))
    assert all(host in page.texts[section] for section in ("verdict", "steps", "ranks"))
    assert page.texts["verdict"].startswith("The job failed with exit code 1.")


def test_a_page_of_1024_ranks_is_small_and_shows_the_outlier(browse, tmp_path):
    job = SimulatedJob(1024, hosts=[f"node{rank // 8}" for rank in range(1024)])
    job.run(900, compute=all_but(1024, 5, [700], 15))
    page = browse(record_of(job, events=[(step / 5, "checkpoint", f"step {step}") for step in range(4000)]))
    assert (tmp_path / "run.html").stat().st_size < 400_000 and page.tags.total() < 6000
    assert "rank 700 on node87" in page.texts["verdict"] and "700node87" in page.texts["ranks"]
    assert page.tags["image"] and "step 3999" in page.texts["events"]


def test_a_job_that_took_no_step_has_a_page(tmp_path):
    write_page(record_of(SimulatedJob(2), exit_code=None), tmp_path / "run.html")
    verdict = Document((tmp_path / "run.html").read_text()).texts["verdict"]
    assert "its launcher was killed" in verdict and "nothing to report" in verdict


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ArgumentError, match="pip install matplotlib"):
        check_available()


def test_the_launcher_loads_the_plotting_library_only_to_draw():
    script = "import sys, horovod.runner.launch, horovod.runner._report as page; page.check_available(); "
    script += "print(sys.modules.keys() & {'matplotlib', 'numpy'})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
