"""What is installed: Roundel's version, and perhaps the original Horovod, whose files go into the same package."""

import functools
import os
import sys

# The Horovod API level, which other tools parse. Roundel's own version is roundel_version().
HOROVOD_VERSION = "0.29.0"
# The folder from which this copy of the package was imported.
PACKAGE_PARENT = os.path.dirname(os.path.dirname(__file__))

_METADATA_SUFFIXES = (".dist-info", ".egg-info", ".egg-link", ".egg")


def refuse_original_horovod() -> None:
    """Raise ImportError if a distribution named horovod is on the import path."""
    record = _find_original_horovod()
    if record is None:
        return
    raise ImportError(
        f"Roundel cannot run beside the original Horovod distribution, found at {record}.\n"
        "Both provide the 'horovod' package and 'horovodrun', so their files overwrite each other.\n"
        "Uninstall both, then reinstall Roundel from its path or URL (it is not on PyPI):\n"
        f"    {sys.executable} -m pip uninstall horovod roundel\n"
        f"    {sys.executable} -m pip install <path or git URL of Roundel>",
        name="horovod",
    )


def _find_original_horovod() -> str | None:
    # Every process of a job runs this, so it avoids importlib.metadata, which is slow to import.
    for folder in sys.path:
        try:
            names = os.listdir(folder or os.curdir)
        except OSError:
            continue
        for name in names:
            if name.endswith(_METADATA_SUFFIXES) and name.rpartition(".")[0].partition("-")[0].lower() == "horovod":
                return os.path.abspath(os.path.join(folder, name))
    return None


@functools.cache
def roundel_version() -> str:
    """Return the installed version of Roundel, which must be the same on every host of a job."""
    import importlib.metadata  # This import is slow, and most processes never need it.

    try:
        return importlib.metadata.version("roundel")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
