"""Starting what a job gives out beside its workers' output: its record, its page and its metrics."""

from __future__ import annotations

import contextlib
from argparse import Namespace
from pathlib import Path

from horovod.runner._driver import Job
from horovod.runner._output import Console


def open_outputs(job: Job, options: Namespace, console: Console, stack: contextlib.ExitStack) -> None:
    """Call this once, on the host that leads the job. Close `stack` when the journal has the job's outcome.

    Whatever can be refused comes first, so that a bad flag leaves an earlier job's record as it is.
    """
    if options.report_file:
        from horovod.runner._cli.report_file import check_report_file, write_at_end

        page = Path(options.report_file)
        check_report_file(page)
    if options.metrics_port:
        from horovod.runner._cli.metrics import serve_metrics

        address, port = options.metrics_port
        server = serve_metrics(address, port, console.journal)
        host = f"[{address}]" if ":" in address else address
        announce = console.log.info if port else console.print
        announce(f"the metrics are at http://{host}:{server.server_address[1]}/metrics")
    if options.report_file or options.output_filename:
        console.journal.begin(job.title)
    if options.report_file:  # The page comes after the last record, since drawing it takes a while.
        stack.callback(write_at_end, page, console)
    if options.output_filename:
        from horovod.runner._record.writing import keeping_in

        stack.enter_context(keeping_in(Path(options.output_filename), console.journal, console.report_lost_copy))
