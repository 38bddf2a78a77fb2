"""The driver: a daemon, and the workers that it starts. `nnburst serve` runs it."""
