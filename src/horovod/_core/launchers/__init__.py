"""Joining a job, whichever launcher started it."""
