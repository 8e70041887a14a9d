"""The picture in the README."""

from pathlib import Path

import matplotlib.pyplot as plt

from figures import ROUNDEL, Table

_COLOURS = {ROUNDEL: "#1f6fb2", "ddp": "#e08a2e", "gloo": "#e08a2e", "alone": "#a8a8a8"}
_NAMES = {ROUNDEL: "Roundel", "ddp": "DDP, fastest setting", "gloo": "Gloo", "alone": "no communication"}


def draw(steps: Table, allreduce: Table, path: Path) -> None:
    plt.switch_backend("svg")
    plt.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "roundel", "axes.spines.top": False, "axes.spines.right": False}
    )
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
    for offset, name in zip((-0.27, 0, 0.27), ("alone", ROUNDEL, "ddp"), strict=True):
        places = [at + offset for at in range(len(steps))]
        heights = [row[name] / row["alone"] for row in steps.values()]
        left.bar_label(left.bar(places, heights, 0.26, color=_COLOURS[name], label=_NAMES[name]), fmt="%.2f", size=8)
    left.set_xticks(range(len(steps)), [label.removesuffix(" (ms)") for label in steps])
    left.set(title="Training step, two ranks (lower is better)", ylabel="time, relative to no communication")
    left.margins(y=0.25)
    left.legend(frameon=False, ncols=3, loc="upper center", fontsize=8)

    sizes = [label.removeprefix("allreduce, ").removesuffix(" (us)") for label in allreduce]
    for name in ("gloo", ROUNDEL):
        right.plot(sizes, [row[name] for row in allreduce.values()], "o-", color=_COLOURS[name], label=_NAMES[name])
    right.set(title="Allreduce, two ranks (lower is better)", ylabel="microseconds", yscale="log")
    right.legend(frameon=False, fontsize=8)
    figure.savefig(path, metadata={"Date": None})
