"""What `import nnburst` offers: `load`, `Model` and `BoundCall`."""
