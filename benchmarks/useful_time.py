"""What the useful_time scripts share: a job that loses a worker every 15 s, and the share of its time that was useful.

A step sleeps, as a host does while its GPU works, so that ranks do not compete for cores. Useful time is the rate of
batches that were kept, over whole periods of 15 s from the first kill, as a share of the best rate. That is the highest
over any 3 s, in this job or in one with no kills, no checkpoints and no spares under the same launcher.
"""

import argparse
import bisect
import itertools
import os
import signal
import statistics
import time
from pathlib import Path

STEP_SECONDS = 0.05
FIRST_KILL_SECONDS, KILL_SECONDS, UNDISTURBED_SECONDS = 10, 15, 4
_STRETCH_SECONDS = 3


class Trial:
    """One rank's view of the job. The clock starts at the first step, and runs on through restarts."""

    def __init__(self) -> None:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("launcher", choices=["roundel", "torchrun"])
        parser.add_argument("folder", type=Path)
        parser.add_argument("kills", type=int)
        args = parser.parse_args()
        self.folder, self._kills = args.folder, args.kills
        self.is_under_torchrun = args.launcher == "torchrun"
        self.saves_itself = self.is_under_torchrun and args.kills > 0
        self._append("imported")

    def goes_on(self) -> bool:
        length = FIRST_KILL_SECONDS + self._kills * KILL_SECONDS if self._kills else UNDISTURBED_SECONDS
        return self._elapsed() < length

    def work(self, rank: int, size: int) -> None:
        """Stand for a forward pass. The last rank dies at its end, if a kill is due."""
        time.sleep(STEP_SECONDS)
        number = int((self._elapsed() - FIRST_KILL_SECONDS) // KILL_SECONDS)
        if rank == size - 1 and 0 <= number < self._kills and not (mark := self.folder / f"kill-{number}").exists():
            mark.touch()
            self._append("kills")
            os.kill(os.getpid(), signal.SIGKILL)

    def note(self, batches: int) -> None:
        """Call this on rank 0 after a step, with the number of batches that are in the weights."""
        self._append("steps", batches)

    def _elapsed(self) -> float:
        if not (start := self.folder / "start").exists():
            start.touch()
        return time.time() - start.stat().st_mtime

    def _append(self, name: str, value: int = 0) -> None:
        with open(self.folder / name, "a") as log:
            log.write(f"{time.time()} {value}\n")


def figures_of(folder: Path, undisturbed: Path, ranks: int) -> dict[str, float]:
    steps, kills = _rows(folder / "steps"), [at for at, _ in _rows(folder / "kills")]
    first = max(index for index, (at, _) in enumerate(steps) if at < kills[0])
    imported = [at for at, _ in _rows(folder / "imported")]
    # A step of all ranks adds this many batches. After a restart from an older checkpoint, the next one does.
    whole = [at for (_, before), (at, batches) in itertools.pairwise(steps) if batches - before == ranks]
    starts = [min((at for at in imported if at > kill), default=None) for kill in kills]
    recoveries = [
        (start - kill, min((at for at in whole if at > start), default=steps[-1][0]) - start)
        for kill, start in zip(kills, starts, strict=True)
        if start
    ]
    return {
        "useful time (%)": 100 * _rate(steps[first:]) / max(map(_best_rate, (steps, _rows(undisturbed / "steps")))),
        "kill to imported (ms)": 1e3 * statistics.median(before for before, _ in recoveries),
        "imported to step (ms)": 1e3 * statistics.median(after for _, after in recoveries),
    }


def _rows(file: Path) -> list[tuple[float, int]]:
    return [(float(at), int(value)) for at, value in map(str.split, file.read_text().splitlines())]


def _best_rate(rows: list[tuple[float, int]]) -> float:
    times = [at for at, _ in rows]
    stretches = ((first, bisect.bisect(times, at + _STRETCH_SECONDS)) for first, at in enumerate(times))
    return max(_rate(rows[first : last + 1]) for first, last in stretches if last < len(rows))


def _rate(rows: list[tuple[float, int]]) -> float:
    return (rows[-1][1] - rows[0][1]) / (rows[-1][0] - rows[0][0])
