"""What a worker counts of each model, for `nnburst status` and the metrics."""
