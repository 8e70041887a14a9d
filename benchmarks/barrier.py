"""One rank of the control benchmark: the median time of a barrier, which moves no tensor."""

import argparse
import statistics
import time

from figures import publish
from libraries import LIBRARIES

WARM_UP, REPEATS = 20, 300


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=LIBRARIES)
    args = parser.parse_args()

    with LIBRARIES[args.library]() as library:
        times = []
        for _ in range(WARM_UP + REPEATS):
            start = time.perf_counter()
            library.barrier()
            times.append(time.perf_counter() - start)
        if library.rank == 0:
            publish({f"barrier, {library.size} ranks (us)": statistics.median(times[WARM_UP:]) * 1e6})


if __name__ == "__main__":
    main()
