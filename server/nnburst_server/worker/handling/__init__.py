"""What the scheduler and a handler know of each other."""
