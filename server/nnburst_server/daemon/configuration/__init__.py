"""What the driver is told to serve, by its command line and its config file."""
