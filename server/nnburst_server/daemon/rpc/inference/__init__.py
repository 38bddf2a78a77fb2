"""The Open Inference Protocol, for the models that were given to `nnburst serve`."""
