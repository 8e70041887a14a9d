from horovod.runner.launch import run_commandline

run_commandline()
