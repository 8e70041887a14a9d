"""Merging the workers' output and the launcher's messages into its stdout and stderr."""

from horovod.runner._output.console import Console
