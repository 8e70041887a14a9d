"""horovod.run. Every process of a job imports this module, so it imports the launcher only when it is called."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def run(
    func: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[float] | None = None,
    hosts: str | None = None,
    hostfile: str | os.PathLike[str] | None = None,
    host_discovery_script: str | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | os.PathLike[str] | None = None,
    disable_cache: bool | None = None,
    output_filename: str | os.PathLike[str] | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Sequence[str] | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
    *,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: float | None = None,
    keep_checkpoints: int | None = None,
    keep_best: str | None = None,
    start_afresh: bool | None = None,
    resume_from: str | os.PathLike[str] | None = None,
    weights_from: str | os.PathLike[str] | None = None,
    changed_settings: str | None = None,
    grace_seconds: float | None = None,
) -> list[Any]:
    """Call `func(*args, **kwargs)` on every rank of a new job, and return the results in rank order.

    The options are horovodrun's; `executable` is the workers' Python. When a rank raises, the job ends, and this
    raises a RuntimeError with the rank and its traceback that is also, where possible, of the worker's error's type.
    With `min_num_proc` or `host_discovery_script` the job is elastic, and the results are its last generation's.
    """
    given = dict(locals())  # Most of the arguments have the names of horovodrun's options.
    from horovod.runner._cli import read_tunables
    from horovod.runner._function import run_function

    interfaces = network_interfaces or network_interface
    size, least = num_proc if np is None else np, min_num_proc if min_np is None else min_np
    if size == 1 and least:  # 1 is the default size, and must not contradict the minimum.
        size = least
    given["num_proc"], given["min_num_proc"] = size, least
    given["max_num_proc"] = max_num_proc if max_np is None else max_np
    given["nics"] = [interfaces] if isinstance(interfaces, str) else interfaces
    return run_function(**(given | read_tunables(**given)))
