"""Run a command on simulated GPUs, and fail if any of its processes made an unordered access to their memory.

python tests/simgpu/run.py horovodrun -np 2 python examples/digits.py
python tests/simgpu/run.py --gpus 1 python -m pytest -m gpu
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from compiler import BuildError, build_library

STARTUP = Path(__file__).resolve().parent / "startup"
MAX_GPUS = 16  # as in native/devices.h
SIGNAL_EXIT_BASE = 128  # A shell reports a command that a signal ended as this plus the signal's number.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpus", type=int, default=3, metavar="N", help="how many GPUs there are (default: 3)")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND")
    arguments = parser.parse_args()
    if not arguments.command:
        parser.error("give a command to run")
    if not 1 <= arguments.gpus <= MAX_GPUS:
        parser.error(f"--gpus must be from 1 to {MAX_GPUS}")
    return arguments


def environment(folder: Path, library: Path, gpu_count: int) -> dict[str, str]:
    # LD_PRELOAD cannot hold a path with a space, which a checkout's may have.
    link = folder / library.name
    link.symlink_to(library)
    variables = os.environ | {"SIMGPU_FOLDER": str(folder), "SIMGPU_COUNT": str(gpu_count)}
    variables.pop("CUDA_VISIBLE_DEVICES", None)  # It was meant for the machine's real GPUs.
    for name, first in (("LD_PRELOAD", link), ("PYTHONPATH", STARTUP), ("PATH", Path(sys.executable).parent)):
        variables[name] = os.pathsep.join(filter(None, [str(first), variables.get(name)]))
    return variables


def run_command(command: list[str], variables: dict[str, str]) -> int:
    try:
        process = subprocess.Popen(command, env=variables)
    except OSError as error:
        sys.exit(f"simgpu: Cannot run {command[0]}: {error.strerror}.")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends Ctrl-C to the command too.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: process.send_signal(number))
    code = process.wait()
    return code if code >= 0 else SIGNAL_EXIT_BASE - code


def main() -> int:
    arguments = parse_arguments()
    try:
        library = build_library()
    except BuildError as error:
        sys.exit(f"simgpu: {error}")
    with tempfile.TemporaryDirectory(prefix="simgpu-", ignore_cleanup_errors=True) as folder:
        race_log = Path(folder, "races")
        race_log.touch()
        code = run_command(arguments.command, environment(Path(folder), library, arguments.gpus))
        races = race_log.read_text().splitlines()
    if races:
        print(f"simgpu: Unordered accesses to GPU memory ({len(races)}):", *races, sep="\n  ", file=sys.stderr)
    return code or (1 if races else 0)


if __name__ == "__main__":
    sys.exit(main())
