"""One rank of the allreduce benchmark: the median time of a blocking, in-place float32 sum."""

import argparse
import statistics
import time

import torch

from figures import publish
from libraries import LIBRARIES, Library

WARM_UP = 2


def size_label(nbytes: int) -> str:
    for unit, scale in (("MiB", 2**20), ("KiB", 2**10)):
        if nbytes % scale == 0:
            return f"{nbytes // scale} {unit}"
    return f"{nbytes} B"


def median_seconds(library: Library, nbytes: int) -> float:
    # Small whole numbers add exactly in float32, in any order.
    pattern = (torch.arange(nbytes // 4) % 251).float()
    tensor = torch.empty_like(pattern)
    times = []
    for repeat in range(max(10, min(300, 2**28 // nbytes))):
        torch.add(pattern, library.rank + repeat, out=tensor)
        library.sum_in_place(torch.zeros(3))  # Lines the ranks up, so that their skew is not timed.
        start = time.perf_counter()
        library.sum_in_place(tensor)
        times.append(time.perf_counter() - start)
        expected = pattern * library.size + sum(rank + repeat for rank in range(library.size))
        if not torch.equal(tensor, expected):
            raise SystemExit(f"wrong sum of {size_label(nbytes)} on rank {library.rank}, repeat {repeat}")
    return statistics.median(times[WARM_UP:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("--bytes", type=int, nargs="+", required=True)
    args = parser.parse_args()

    torch.set_num_threads(1)
    with LIBRARIES[args.library]() as library:
        figures = {f"{size_label(nbytes)} (us)": median_seconds(library, nbytes) * 1e6 for nbytes in args.bytes}
        if library.rank == 0:
            publish(figures)


if __name__ == "__main__":
    main()
