"""horovodrun's flags and config file, and the job that they describe."""

from horovod.runner._cli.arguments import parse_command_line
from horovod.runner._cli.descriptors import RAISE_THE_LIMIT, replace_closed_streams, reserve_descriptors
from horovod.runner._cli.flags import build_parser
from horovod.runner._cli.idle_flags import describe_idle_flags
from horovod.runner._cli.job_options import describe_job, open_supervisor
from horovod.runner._cli.job_outputs import open_outputs
from horovod.runner._cli.tunables import read_tunables
