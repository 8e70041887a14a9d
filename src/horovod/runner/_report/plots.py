"""Drawing a run as SVG, with matplotlib."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from horovod.runner._report.run import Run

PART_NAMES = ("waiting for data", "computing", "transfer", "waiting for the slowest")
PART_COLORS = ("#e69f00", "#0072b2", "#009e73", "#c3c9d1")
MOST_LINES = 8  # A job with more ranks gets a band or a heat map.
_OUTLIERS = 3
_OUTLIER_SHARE = 0.05  # by which an outlier exceeds the median rank, over the whole run
_LONGEST_HOST = 20
_MARK_COLORS = {
    "checkpoint": "#1a7f37",
    "failure": "#cf222e",
    "reset": "#8250df",
    "restart": "#8250df",
    "stall": "#cf222e",
    "warning": "#bf8700",
}
_MARK_SHAPES = {"checkpoint": "s", "failure": "X", "reset": "D", "restart": "o", "stall": "P"}
_MARK_PLACES = 150  # along the axis. Marks of one kind that fall on the same place are drawn once.
_MOST_MARK_LINES = 20  # of one kind
_STYLE = {
    "axes.edgecolor": "#8c959f",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "grid.color": "#eaeef2",
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "svg.fonttype": "none",  # Text stays text, which the browser draws and can search.
    "text.parse_math": False,  # A dollar sign in a name is only that.
}


def color_of_mark(kind: str) -> str:
    return _MARK_COLORS.get(kind, "#6e7781")


def clock_time(seconds: float) -> str:
    minutes, rest = divmod(max(0, round(seconds)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


@contextlib.contextmanager
def drawing() -> Iterator[None]:
    """Draw inside this, so that the user's own settings for matplotlib play no part."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|.*does not support")  # The browser has the fonts.
        warnings.filterwarnings("ignore", "All-NaN|Mean of empty slice")  # These are the pauses.
        yield


def step_times(run: Run) -> str:
    axes = _time_axes(run, "ms")
    _draw_ranks(axes, run, run.curves.parts.sum(axis=2) * 1e3)
    return _finish(axes, run)


def own_work(run: Run) -> str:
    """The ranks' steps are equally long, so a straggler shows only in the time before it starts to wait."""
    work = run.curves.parts[..., :2].sum(axis=2) * 1e3
    if work.shape[1] <= MOST_LINES:
        axes = _time_axes(run, "ms")
        _draw_ranks(axes, run, work)
        return _finish(axes, run)
    # A row of the picture must be a few pixels high, so it shows the slowest of several ranks.
    ranks_in_row = -(-work.shape[1] // 64)
    firsts = np.arange(0, work.shape[1], ranks_in_row)
    rows = np.fmax.reduceat(work, firsts, axis=1).T
    axes = _time_axes(run, "rank" if ranks_in_row == 1 else f"rank (the slowest of each {ranks_in_row})", height=3.0)
    times, ranks = [*run.curves.starts, run.curves.ends[-1]], np.append(firsts, work.shape[1]) - 0.5
    mesh = axes.pcolormesh(times, ranks, rows, cmap="YlOrRd", vmin=0, rasterized=True)
    axes.grid(False)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.figure.colorbar(mesh, cax=axes.inset_axes([1.02, 0, 0.02, 0.5]), label="ms")
    return _finish(axes, run, starts_at_zero=False)


def split(run: Run) -> str:
    axes, curves = _time_axes(run, "ms"), run.curves
    edges = np.column_stack([curves.starts, curves.ends]).ravel()
    parts = np.repeat(np.nan_to_num(np.nanmean(curves.parts, axis=1)) * 1e3, 2, axis=0)
    axes.stackplot(edges, parts.T, labels=PART_NAMES, colors=PART_COLORS, linewidth=0)
    return _finish(axes, run)


def memory(run: Run, mebibytes: np.ndarray) -> str:
    axes = _time_axes(run, "MiB", height=2.0)
    _draw_ranks(axes, run, mebibytes)
    return _finish(axes, run)


def _time_axes(run: Run, unit: str, height: float = 2.3) -> Any:
    figure = Figure(figsize=(10, height))
    axes = figure.add_axes((0.07, 0.42 / height, 0.71, 1 - 0.62 / height))  # The plots' time axes line up.
    axes.set(xlim=(0, max(run.seconds, 1.0) * 1.01), ylabel=unit, xlabel="time since the start")
    axes.set_xticks(_ticks(max(run.seconds, 1.0)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: clock_time(seconds)))
    return axes


def _ticks(seconds: float) -> np.ndarray:
    """Up to ten ticks, at round numbers of seconds, minutes or hours."""
    unit = 3600 if seconds > 5 * 3600 else 60 if seconds > 5 * 60 else 1
    ticks = MaxNLocator(10, steps=[1, 2, 3, 5, 10], integer=True).tick_values(0, seconds / unit) * unit
    return ticks[(ticks >= 0) & (ticks <= seconds)]


def _draw_ranks(axes: Any, run: Run, values: np.ndarray) -> None:
    """Draw a line for each rank, or for a large job a band and the ranks that lie furthest above the median."""
    times, ranks = run.curves.middles, list(range(values.shape[1]))
    is_pause = np.isnan(run.curves.parts).all(axis=(1, 2))
    if len(ranks) > MOST_LINES:
        known = is_pause | ~np.isnan(values).all(axis=1)
        least, median, most = (reduce(values, axis=1) for reduce in (np.nanmin, np.nanmedian, np.nanmax))
        axes.fill_between(times[known], least[known], most[known], color="#d8dee4", linewidth=0, label="all ranks")
        axes.plot(times[known], median[known], color="#24292f", label="median rank", zorder=3)
        excess = np.nansum(values - median[:, None], axis=0)
        highest = np.argsort(-excess, kind="stable")[:_OUTLIERS]
        ranks = [int(rank) for rank in highest if excess[rank] > _OUTLIER_SHARE * np.nansum(median)]
    for rank in ranks:
        known = is_pause | ~np.isnan(values[:, rank])
        marker = "." if known.sum() < 10 else ""  # A line through a single point would not show.
        axes.plot(times[known], values[known, rank], marker=marker, markersize=4, label=_label(run, rank))


def _label(run: Run, rank: int) -> str:
    if len(set(run.hosts)) < 2 or rank >= len(run.hosts):
        return f"rank {rank}"
    return f"rank {rank} on {_shortened(run.hosts[rank])}"


def _shortened(name: str) -> str:
    name = "".join(letter if letter.isprintable() else "?" for letter in name)
    return name if len(name) <= _LONGEST_HOST else f"{name[: _LONGEST_HOST - 1]}…"


def _draw_marks(axes: Any, run: Run) -> None:
    place, at_top = max(run.seconds, 1.0) / _MARK_PLACES, axes.get_xaxis_transform()
    for kind in _MARK_COLORS:
        by_place = {round(mark.seconds / place): max(0.0, mark.seconds) for mark in run.marks if mark.kind == kind}
        if not (times := list(by_place.values())):
            continue
        style = {"color": color_of_mark(kind), "transform": at_top}
        if len(times) <= _MOST_MARK_LINES:
            axes.vlines(times, 0, 1, linewidth=0.8, linestyles="dashed", **style)
        # A reset or a restart follows its cause at once, and would hide that mark.
        shape, height = _MARK_SHAPES.get(kind, "v"), 1.055 if kind in ("reset", "restart") else 1
        axes.plot(times, [height] * len(times), shape, markersize=5, clip_on=False, scaley=False, label=kind, **style)


def _finish(axes: Any, run: Run, starts_at_zero: bool = True) -> str:
    bottom, top = axes.get_ylim()
    _draw_marks(axes, run)
    axes.set_ylim((0, top * 1.08) if starts_at_zero else (bottom, top))
    if entries := len(axes.get_legend_handles_labels()[0]):
        size = 9 if entries <= 9 else 6.5
        axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1.04), fontsize=size, labelspacing=0.3, handlelength=1.4)
    text = io.StringIO()
    axes.figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return "<svg" + text.getvalue().partition("<svg")[2]
