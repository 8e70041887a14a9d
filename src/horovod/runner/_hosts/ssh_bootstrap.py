"""The first code to run on a remote host. Its source is sent over ssh, so it can report that Roundel is missing."""

import json
import sys

GREETING = "roundel-agent-follows "


def start(job_id: str, search_path: "list[str]") -> None:
    sys.path[:0] = search_path
    try:
        from horovod._installation import roundel_version
        from horovod.runner._agent.server import run_agent
    except Exception as error:
        _greet(error=f"{type(error).__name__}: {error}")
    else:
        _greet(version=roundel_version())
        run_agent(job_id)


def _greet(**facts: str) -> None:
    print(f"\n{GREETING}{json.dumps(facts)}", flush=True)
