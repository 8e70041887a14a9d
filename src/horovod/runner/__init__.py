"""Starting and supervising a job's workers. It imports no framework."""
