"""The supervisor of a job: it checks the hosts, assigns ranks, handles failures and ends the job."""

from horovod.runner._driver.fixed import FixedSupervisor, HostSource
from horovod.runner._driver.job import Job, JobResult
from horovod.runner._driver.rank_assignment import ReadyHost, assign_ranks
from horovod.runner._driver.relay import Relay, connect_to_leader, join_job, localize
from horovod.runner._driver.signals import outlive_warnings
from horovod.runner._driver.status_server import STATUS_VERSION, ask_jobs
from horovod.runner._driver.supervisor import Supervisor
