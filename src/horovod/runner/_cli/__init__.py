"""horovodrun's flags and config file, and the job that they describe."""

from horovod.runner._cli.arguments import build_parser, parse_command_line
from horovod.runner._cli.job_options import describe_job, open_supervisor
