"""Between a client that starts a driver, and that driver."""

ON_DEMAND = "--on-demand"
"""Makes the daemon leave its parent, and write one of these lines to stdout unless it fails."""
READY = b"ready\n"
ADDRESS_IN_USE = b"in use\n"
