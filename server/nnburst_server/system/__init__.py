"""What the daemon and its workers ask of Linux. It imports nothing slow."""
