"""A worker as a process: its start, its models, and the daemon's commands."""
