"""Supervising a job whose hosts and workers come and go."""
