"""The computing in one round of a large job, on the rank that also relays it. No network is involved."""

import marshal
import statistics
import time

from figures import ROUNDEL, Table
from horovod._control.match_rules import PLAIN
from horovod._core.engine.planner import Matched, Planner
from horovod._core.transport.tcp_star import pack_table, unpack_table

SIZES = (8, 64, 1024)
REPEATS = 200


def median_seconds(size: int, alike: bool) -> float:
    """Every rank asks for one operation. Unless they are `alike`, each adds a detail, as allgather does its rows."""
    key, spec = ("allreduce", "layer.weight"), ("torch.float32", (1024, 1024), "cpu", 1, 1.0, 1.0)
    news = [(((key, spec, PLAIN, None if alike else rank),), key) for rank in range(size)]
    sent = [marshal.dumps(each, 2) for each in news]
    planner, own, times = Planner(size), sent[0], []
    for _ in range(REPEATS):
        start = time.perf_counter()
        messages = unpack_table(pack_table(sent), size, 0, own)
        plan = planner.advance([news[0] if message == own else marshal.loads(message) for message in messages])
        times.append(time.perf_counter() - start)
        if len(plan) != 1 or not isinstance(plan[0], Matched) or len(plan[0].details) != size:
            raise SystemExit(f"wrong plan for {size} ranks: {plan}")
    return statistics.median(times)


def measure_rounds() -> Table:
    return {
        f"{label} round, {size:,} ranks (us)": {ROUNDEL: median_seconds(size, alike) * 1e6}
        for label, alike in (("alike", True), ("unlike", False))
        for size in SIZES
    }
