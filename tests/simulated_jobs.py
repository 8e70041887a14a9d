"""Heartbeats of simulated ranks, for testing the report on jobs that are too large or too long to run."""

import numpy as np

from horovod._control.health import HEARTBEAT_SECONDS, History, Memory, Status, StepTime, Usage, WorkerState
from horovod._control.health.usage_report import describe_usage

START = 1_800_000_000.0
MIB = 2**20


class SimulatedJob:
    """Its ranks take synchronous steps, and count all blocked time as transfer, as on PyTorch's own back ends.

    Every step has some jitter. With `is_noisy`, a rank also spends a fifth of its time in spells of about three seconds
    in which it runs 1.8 times as slowly.
    """

    def __init__(self, size, seed=0, is_noisy=False, hosts=None, **usage):
        self.now, self.random, self.is_noisy, self.usage = START, np.random.default_rng(seed), is_noisy, usage
        self.history = History(lambda: self.now)
        self.generation = 0
        self.form(size, hosts)

    def form(self, size, hosts=None):
        """Start a new generation."""
        self.generation += 1
        self.members = [WorkerState(rank, host=hosts[rank] if hosts else "node", rank=rank) for rank in range(size)]
        self.steps, self.totals, self.is_slow = 1, np.zeros((3, size)), self.random.random(size) < 0.2

    def run(self, seconds, data=0.001, compute=0.1, transfer=0.003, memory=None, round_trips=1e-4):
        """`data` and `compute` are seconds: one number, one for each rank, or a function of the step that gives those.

        `memory` is a function of the rank and the seconds since the start.
        """
        end, size = self.now + seconds, len(self.members)
        while self.now < end:
            due, steps = self.now + HEARTBEAT_SECONDS, []
            while self.now < due:
                steps.append(self._step(data, compute, transfer))
            stride = 1 << ((len(steps) - 1) // 16).bit_length()
            chosen = [step for step in steps if not step[0] % stride]
            totals, trips = self.totals.T.tolist(), np.broadcast_to(round_trips, size).tolist()
            for rank, member in enumerate(self.members):
                whole, loading, blocked = totals[rank]
                member.status = Status(
                    usage=Usage(self.steps - 1, whole, blocked, data=loading, **self.usage),
                    step_times=[StepTime(number, *parts[rank], 0.0) for number, parts in chosen],
                    memory=memory(rank, self.now - START) if memory else Memory(500 * MIB),
                    round_trip=trips[rank],
                )
                self.history.note(str(self.generation), size, member)
        return self

    def report(self):
        return describe_usage(self.members, self.history)

    def _step(self, data, compute, transfer):
        self.steps, size = self.steps + 1, len(self.members)
        pace = self.random.lognormal(0, 0.03, size) * np.where(self.is_slow & self.is_noisy, 1.8, 1)
        data, compute = (pace * (part(self.steps) if callable(part) else part) for part in (data, compute))
        seconds = float((data + compute).max() + transfer)
        self.is_slow ^= self.random.random(size) < 1 - np.exp(-seconds / np.where(self.is_slow, 3, 12))
        self.now += seconds
        parts = np.array([np.full(size, seconds), data, seconds - data - compute])
        self.totals += parts
        return self.steps, parts.T.tolist()


def all_but(size, usual, ranks, unusual):
    """One value for each rank."""
    return np.where(np.isin(np.arange(size), ranks), unusual, usual)
