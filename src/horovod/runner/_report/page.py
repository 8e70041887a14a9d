"""The page's HTML. Every text that comes from the job goes through escape()."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape

import numpy as np

from horovod._control.health import NOTHING_TO_REPORT, UsageReport
from horovod.runner._report import plots
from horovod.runner._report.run import Mark, Run

_MOST_EVENTS = 300
# The browser itself then refuses scripts and the network, whatever the page holds.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; background: white; max-width: 1000px; margin: 24px auto;
       padding: 0 20px; overflow-wrap: anywhere }
h1 { font-size: 22px; margin: 0 }
h2 { font-size: 16px; margin: 24px 0 0 }
p { margin: 4px 0 }
pre, code { font: 13px/1.4 ui-monospace, monospace; white-space: pre-wrap; margin: 0 }
svg { display: block; width: 100%; height: auto }
.quiet { color: #59636e; font-size: 13px }
#verdict { margin: 14px 0; padding: 8px 16px; background: #f6f8fa; border-left: 4px solid #0072b2 }
#verdict.failed { border-color: #cf222e }
#verdict p:first-child { font-size: 17px; font-weight: 600; text-wrap: balance }
#verdict p, #verdict pre { margin: 6px 0 }
table { width: 100%; border-collapse: collapse; margin-top: 6px; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: 3px 12px 3px 0; border-bottom: 1px solid #eaeef2; text-align: left; vertical-align: top }
th, td { white-space: nowrap }
td.wide { width: 100% }
#ranks td:nth-child(2) { white-space: normal; min-width: 7em }
#ranks td.wide { width: 25% }
.bar { display: flex; height: 13px; margin-top: 3px }
.key { display: inline-block; width: 9px; height: 9px; margin-right: 5px }
summary { cursor: pointer }
"""


def render(run: Run) -> str:
    sections = [_heading(run), _verdict(run), *_plots(run), _ranks(run.report) if run.report else "", _events(run)]
    head = (
        f'<meta charset="utf-8">\n<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>Report on {escape(run.command[:100])}</title>\n<style>{_STYLE}</style>"
    )
    body = "\n".join(sections)
    return f'<!DOCTYPE html>\n<html lang="en">\n<head>\n{head}\n</head>\n<body>\n{body}\n</body>\n</html>\n'


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _heading(run: Run) -> str:
    facts = [f"started {run.started:%Y-%m-%d %H:%M:%S %Z}"]
    if run.hosts:
        size = f"{_count(len(run.hosts), 'rank')} on {_count(len(set(run.hosts) - {''}), 'host')}"
        facts.append(f"{size} at the end" if any(mark.kind == "reset" for mark in run.marks) else size)
    facts.append("no exit code was recorded" if run.exit_code is None else f"exit code {run.exit_code}")
    return (
        f"<h1>Where the time went</h1>\n<p><code>{escape(run.command)}</code></p>\n"
        f'<p class="quiet">{escape(" · ".join(facts))}</p>'
    )


def _verdict(run: Run) -> str:
    parts = []
    if run.exit_code != 0:
        unknown = "The job was still running, or its launcher was killed."
        parts.append(
            _paragraph(unknown if run.exit_code is None else f"The job failed with exit code {run.exit_code}.")
        )
        if troubles := [mark for mark in run.marks if mark.kind in ("failure", "stall")]:
            parts.append(_text_of(troubles[-1]))
    findings = run.report.findings if run.report else [NOTHING_TO_REPORT]
    if not parts:  # The first sentence is the headline.
        headline, stop, advice = findings[0].partition(". ")
        findings = [headline + stop.strip(), advice, *findings[1:]]
    parts += map(_paragraph, filter(None, findings))
    if run.findings_of_checks:
        parts.append(f"<pre>{escape(run.findings_of_checks)}</pre>")
    return f'<section id="verdict" class="{"failed" if run.exit_code else ""}">{"".join(parts)}</section>'


def _paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _section(name: str, title: str, caption: str, content: str) -> str:
    return f'<section id="{name}"><h2>{title}</h2><p class="quiet">{caption}</p>{content}</section>'


def _plots(run: Run) -> Iterator[str]:
    if not len(run.curves.starts):
        yield _section("steps", "Step time", "No rank reported an optimizer step after its first.", "")
        return
    with plots.drawing():
        yield _section("steps", "Step time", "From the end of one optimizer step to the next.", plots.step_times(run))
        caption = "Data and computing, without the time in collectives. A straggler stands out here."
        yield _section("work", "Each rank's own work in a step", caption, plots.own_work(run))
        yield _section("split", "The parts of a step", "The mean of all ranks.", plots.split(run))
        for name, title, caption, values in (
            ("host-memory", "Host memory", "Resident, without mapped files.", run.curves.host_memory),
            ("gpu-memory", "GPU memory", "In PyTorch's tensors, at the end of a step.", run.curves.gpu_memory),
        ):
            if not np.isnan(values).all():
                yield _section(name, title, caption, plots.memory(run, values))


def _key(color: str, name: str) -> str:
    return f'<span class="key" style="background: {color}"></span>{escape(name)}'


def _ranks(report: UsageReport) -> str:
    names = ["rank", "host", *map(_key, plots.PART_COLORS, plots.PART_NAMES), ""]
    rows = ["".join(f"<th>{name}</th>" for name in names)]
    for row in report.rows:
        parts = zip(row.shares, plots.PART_COLORS, strict=True)
        bar = "".join(f'<span style="width: {share:.1%}; background: {color}"></span>' for share, color in parts)
        cells = "".join(f"<td>{escape(cell)}</td>" for cell in row.cells())
        rows.append(f'{cells}<td class="wide"><div class="bar">{bar}</div></td>')
    return _section("ranks", "The parts by rank", f"{escape(report.title)}.", _table(rows))


def _events(run: Run) -> str:
    marks, caption = run.marks, "" if run.marks else "There were none."
    if len(marks) > _MOST_EVENTS:
        half = _MOST_EVENTS // 2
        marks, caption = marks[:half] + marks[-half:], f"These are the first and the last {half} of {len(marks):,}."
    rows = [
        f"<td>{plots.clock_time(mark.seconds)}</td><td>{_key(plots.color_of_mark(mark.kind), mark.kind)}</td>"
        f'<td class="wide">{_text_of(mark)}</td>'
        for mark in marks
    ]
    return _section("events", "Events", caption, _table(rows))


def _text_of(mark: Mark) -> str:
    """A long text, such as a traceback, is folded below its first line."""
    first, *rest = mark.text.strip().split("\n")
    if len(rest) < 8:
        return f"<pre>{escape(mark.text.strip())}</pre>"
    folded = escape("\n".join(rest))
    return f"<details><summary><code>{escape(first)}</code></summary><pre>{folded}</pre></details>"


def _table(rows: list[str]) -> str:
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
