"""Compile native/ into one library, once for each version of its sources."""

import fcntl
import hashlib
import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "native"
CACHE = SOURCES.parents[2] / "build" / "simgpu"
# With the driver's name, the library also answers those who load the driver themselves.
FLAGS = ["-std=c++20", "-O1", "-Wall", "-Wextra", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1"]
# The wheels whose headers are needed, and a folder of headers in each. Triton has those that CUDA's own wheel lacks.
HEADERS = {
    "torch": "torch/include",
    "nvidia-cuda-runtime": "nvidia/cu13/include",
    "nvidia-nccl-cu13": "nvidia/nccl/include",
    "triton": "triton/backends/nvidia/include",
}


class BuildError(Exception):
    pass


def header_folder(wheel: str) -> Path:
    try:
        folder = Path(importlib.metadata.distribution(wheel).locate_file(HEADERS[wheel]))
    except importlib.metadata.PackageNotFoundError:
        folder = None
    if folder is None or not folder.is_dir():
        raise BuildError(
            f"The simulator needs PyTorch's wheel for CUDA 13, and {sys.executable} lacks the headers of {wheel}. "
            "`pip install torch` brings them all on Linux."
        )
    return folder


def build_library() -> Path:
    """Return the library's path. Of several processes that start together, one compiles and the others wait."""
    includes = [f"-isystem{header_folder(wheel)}" for wheel in HEADERS]
    digest = hashlib.sha256(repr([FLAGS, *map(importlib.metadata.version, HEADERS)]).encode())
    for source in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")]):
        digest.update(source.read_bytes())
    library = CACHE / f"libsimgpu-{digest.hexdigest()[:16]}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            compile_to(library, includes)
    return library


def compile_to(library: Path, includes: list[str]) -> None:
    if not shutil.which("g++"):
        raise BuildError("The simulator needs g++ 11 or later, and PATH has none. On Debian: apt-get install g++")
    # The files are compiled as one, so that the headers, which take most of the time, are read once.
    unit = "".join(f'#include "{source}"\n' for source in sorted(SOURCES.glob("*.cpp")))
    draft = library.with_suffix(".draft")
    command = ["g++", *FLAGS, *includes, "-o", draft, "-x", "c++", "-", "-ldl"]
    if subprocess.run(command, input=unit, text=True).returncode:
        raise BuildError(f"g++ could not compile {SOURCES}. Its messages are above.")
    draft.rename(library)
