"""Where a job's hosts come from, and the launcher's connection to the agent on each."""

from horovod.runner._hosts.connection import (
    AgentConnection,
    AgentGone,
    AgentStream,
    HostInfo,
    LinkStream,
    start_local_agent,
)
from horovod.runner._hosts.hostlist import MOST_RANKS, fill_slots, parse_discovered
from horovod.runner._hosts.joined_hosts import JOIN_TIMEOUT_SECONDS, ArrivingHosts, JoinedHosts, JoinOptions, own_agent
from horovod.runner._hosts.kept_agents import KeptAgents
from horovod.runner._hosts.listed_hosts import (
    SSH_START_TIMEOUT_SECONDS,
    ListedHosts,
    SshConnector,
    listed_slots,
    remote_among,
)
