"""A model, and no measurement: the transformer's step on many hosts, from what two showed."""

import math

from figures import ROUNDEL, Table

HOSTS = (8, 32, 128, 512)
# For each trainer: the bytes that a rank sends in a step, and in how many collectives.
_TRAFFIC = {ROUNDEL: (76e6, 19), "PowerSGD": (1.4e6, 3)}


def extrapolate(allreduce: Table, steps: dict[str, float]) -> Table:
    """A ring takes 2(h - 1) hops, and a cycle goes up and down the tree of hosts. Nothing overlaps."""
    hop_ms = allreduce["allreduce, 4 B (us)"][ROUNDEL] / 1e3 / 2
    bytes_per_ms = 2**24 / (allreduce["allreduce, 16 MiB (us)"][ROUNDEL] / 1e3)
    computing = {ROUNDEL: steps["alone"], "PowerSGD": steps["PowerSGD"]}

    def step_ms(trainer: str, hosts: int) -> float:
        nbytes, collectives = _TRAFFIC[trainer]
        transfer = 2 * (hosts - 1) / hosts * nbytes / bytes_per_ms
        return computing[trainer] + transfer + collectives * 2 * (hosts - 1 + math.ceil(math.log(hosts, 4))) * hop_ms

    return {f"modelled step, {h} hosts (ms)": {trainer: step_ms(trainer, h) for trainer in _TRAFFIC} for h in HOSTS}
