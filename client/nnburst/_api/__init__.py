"""What `import nnburst` offers: `load`, `Model`, `BoundCall` and `share`."""
