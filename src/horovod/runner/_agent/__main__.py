"""`python -m horovod.runner._agent JOB [FOLDER]`. Under `python -S`, FOLDER is where the agent finds psutil."""

import sys

from horovod.runner._agent.server import run_agent

sys.path += sys.argv[2:]
run_agent(sys.argv[1])
