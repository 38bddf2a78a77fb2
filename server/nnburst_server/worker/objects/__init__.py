"""The handler for a shared Python object. Only a worker that was started for one imports it."""
