"""The handler for a backend's programs: their requests, state and batches."""
