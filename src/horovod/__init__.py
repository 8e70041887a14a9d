"""Roundel: data-parallel training with Horovod's API, in pure Python."""

# The Horovod API level, which other tools parse. The distribution has its own version.
__version__ = "0.29.0"
