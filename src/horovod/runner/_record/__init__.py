"""The record of a job: what happens in it, the files that keep that, and reading them again."""

from horovod.runner._record.journal import Journal, as_event
from horovod.runner._record.links import check_link, open_output
