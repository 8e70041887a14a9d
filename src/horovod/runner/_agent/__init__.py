"""The agent: one process on each host that starts, signals and reaps the workers there.

It starts with `python -S`, so these modules import no third-party package at the top.
"""

from horovod.runner._agent.protocol import (
    HEARTBEAT_SECONDS,
    READ_SIZE,
    SILENCE_SECONDS,
    STANDBY_SECONDS,
    AgentMessage,
    AgentReady,
    Exited,
    Frozen,
    Heartbeat,
    Input,
    InputWanted,
    Interrupt,
    KeepSpares,
    MessageDecoder,
    Output,
    PreflightRequest,
    PreflightResult,
    Probe,
    Resume,
    Signal,
    SpareNews,
    StandingBy,
    Start,
    StartFailed,
    Stop,
    encode_message,
)
from horovod.runner._agent.recipients import WARNING_SIGNALS
from horovod.runner._agent.resources import free_port, sweep_shared_memory
from horovod.runner._agent.worker import worker_environment
