"""The process that holds prepared models and runs them."""
