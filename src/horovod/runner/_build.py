"""What this installation is, and what it can do."""

from __future__ import annotations

from horovod._installation import roundel_version


def describe_build() -> str:
    """In Horovod's layout, which scripts search for lines such as `[X] PyTorch`."""
    import horovod
    from horovod.common import util

    has_torch = util.extension_available("torch")
    gloo, nccl = has_torch and util.gloo_built(), has_torch and bool(util.nccl_built())
    sections = {
        "Frameworks": {"TensorFlow": util.extension_available("tensorflow"), "PyTorch": has_torch, "MXNet": False},
        "Controllers": {"MPI": False, "Gloo": gloo},
        "Tensor Operations": {"NCCL": nccl, "DDL": False, "CCL": False, "MPI": False, "Gloo": gloo},
    }
    lines = [f"Horovod v{horovod.__version__}: Roundel {roundel_version()}"]
    for title, parts in sections.items():
        lines += ["", f"Available {title}:", *(f"    [{'X' if has else ' '}] {name}" for name, has in parts.items())]
    return "\n".join(lines)
