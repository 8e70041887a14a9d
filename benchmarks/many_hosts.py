"""Train on 64 ranks in 16 network namespaces, compare the weights with one process's, and count a cycle's traffic.

    python benchmarks/many_hosts.py

It needs root and iproute2. The ranks are forked from this process, so that they share PyTorch's memory. The counts are
of the frames on the busiest rank's TCP links, sent and received, without the 36 bytes that frame and sign each one.
The same messages then go through the tree code for larger, simulated jobs.
"""

import argparse
import contextlib
import ctypes
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import secrets
import subprocess
from collections.abc import Iterator
from typing import Any

import torch

import horovod.torch as hvd
from horovod._core import engine_of
from simulated_round import RANKS_PER_HOST, busiest_host

NETWORK, DEVICE = "10.79.0", "wire"
SIMULATED_SIZES = (1024, 4096)
STEPS, ROWS_PER_RANK = 5, 2
BOOT = 'set -e; hostname "$0"; mount -t tmpfs -o size=64m none /dev/shm; ip link set lo up; echo up; exec cat'

Cycle = tuple[bytes, int, int]  # a rank's own message, and the frames and bytes on its links


@contextlib.contextmanager
def namespace(name: str) -> Iterator[int]:
    """Make a host with its own network and /dev/shm. Yield the id of the process that keeps it alive."""
    command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", BOOT, name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout or not holder.stdout.readline():
            raise SystemExit("Making namespaces needs root and iproute2.")
        yield holder.pid


@contextlib.contextmanager
def bridged_hosts(count: int) -> Iterator[list[int]]:
    def run_in(pid: int, line: str) -> None:
        subprocess.run(["nsenter", "-t", str(pid), "--net", "sh", "-ec", line], check=True)

    with contextlib.ExitStack() as stack:
        switch = stack.enter_context(namespace("switch"))
        run_in(switch, "ip link add hub type bridge; ip link set hub up")
        hosts = [stack.enter_context(namespace(f"host{number}")) for number in range(count)]
        for number, pid in enumerate(hosts, 1):
            run_in(switch, f"ip link add port{number} type veth peer name {DEVICE} netns {pid}")
            run_in(switch, f"ip link set port{number} master hub up")
            run_in(pid, f"ip addr add {NETWORK}.{number}/24 dev {DEVICE}; ip link set {DEVICE} up")
        for pid in hosts:  # The kernel takes up to a second to report the carrier.
            run_in(pid, f"until ip link show {DEVICE} | grep -q 'state UP'; do sleep 0.05; done")
        yield hosts


def train(size: int, rank: int | None) -> torch.Tensor:
    """Train on one rank's rows, or with None on all rows in one process. Return the weights."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1)).double()
    optimizer: Any = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    if rank is not None:
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    for batch in torch.randn(STEPS, size, ROWS_PER_RANK, 32, dtype=torch.float64):
        rows = batch if rank is None else batch[rank]
        optimizer.zero_grad()
        (model(rows) - rows.sum(-1, keepdim=True).sin()).square().mean().backward()
        optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def record_cycles() -> list[Cycle]:
    """Return a list that gains an item for each of this rank's cycles from now on."""
    control: Any = engine_of(hvd.global_process_set).communicator.control
    links, cycles, lengths = control._links, list[Cycle](), list[int]()
    exchange, send, receive = control.exchange, links.send, links.receive

    def counted_send(peer: int, frame: bytes) -> None:
        lengths.append(len(frame))
        send(peer, frame)

    def counted_receive(peers: list[int]) -> Any:
        lengths.append(len((received := receive(peers))[1]))
        return received

    def counted_exchange(message: bytes, *arguments: Any) -> Any:
        lengths.clear()
        messages = exchange(message, *arguments)
        cycles.append((message, len(lengths), sum(lengths)))
        return messages

    control.exchange, links.send, links.receive = counted_exchange, counted_send, counted_receive
    return cycles


def run_rank(rank: int, hosts: list[int], results: multiprocessing.connection.Connection) -> None:
    size = len(hosts) * RANKS_PER_HOST
    for kind in ("net", "uts", "mnt"):
        with open(f"/proc/{hosts[rank // RANKS_PER_HOST]}/ns/{kind}") as file:
            if ctypes.CDLL(None).setns(file.fileno(), 0):
                raise SystemExit(f"rank {rank} could not enter its host")
    place = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank % RANKS_PER_HOST, "LOCAL_WORLD_SIZE": RANKS_PER_HOST}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR=f"{NETWORK}.1", MASTER_PORT="29500", GLOO_SOCKET_IFNAME=DEVICE)
    hvd.init()
    cycles = record_cycles()
    weights = train(size, rank)
    hvd.allreduce(torch.ones(2**12), name="layer.weight")
    results.send((weights.tolist(), dict(zip(("backward()", "step()", "allreduce"), cycles[-3:], strict=True))))
    hvd.shutdown()


def run_job(hosts: list[int]) -> list[tuple[list[float], dict[str, Cycle]]]:
    context = multiprocessing.get_context("fork")
    with contextlib.ExitStack() as stack:
        readers, processes = [], []
        for rank in range(len(hosts) * RANKS_PER_HOST):
            reader, writer = context.Pipe(duplex=False)
            (process := context.Process(target=run_rank, args=(rank, hosts, writer))).start()
            stack.callback(process.kill)
            writer.close()
            readers.append(reader)
            processes.append(process)
        try:
            results = [reader.recv() for reader in readers]
        except EOFError:
            raise SystemExit("A rank failed.") from None
        for process in processes:
            process.join()
        return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hosts", type=int, default=16, choices=range(2, 33), metavar="N", help="from 2 to 32")
    size = parser.parse_args().hosts * RANKS_PER_HOST
    os.environ["ROUNDEL_SECRET"] = secrets.token_hex(16)
    torch.set_num_threads(1)
    importlib.import_module("torch._dynamo")  # Each rank's optimizer would import it again.
    gc.freeze()  # A collection in a rank would otherwise copy the pages that the ranks share.
    with bridged_hosts(size // RANKS_PER_HOST) as hosts:
        weights, cycles = zip(*run_job(hosts), strict=True)

    error = (torch.tensor(weights[0], dtype=torch.float64) - train(size, None)).abs().max().item()
    if weights.count(weights[0]) != size or not error < 1e-12:
        raise SystemExit(f"The ranks' weights differ from each other, or by {error:.1e} from those of one process.")
    print(f"All {size} ranks have the same weights, within {error:.1e} of those of one process.")
    for name in cycles[0]:
        messages, frames, lengths = zip(*(each[name] for each in cycles), strict=True)
        print(f"{name}, {size} real ranks: {max(frames)} messages, {max(lengths):,} bytes")
        for simulated in SIMULATED_SIZES:
            most_frames, most_bytes = busiest_host([messages[rank % size] for rank in range(simulated)])
            print(f"{name}, {simulated:,} simulated ranks: {most_frames} messages, {most_bytes:,} bytes")


if __name__ == "__main__":
    main()
