"""What client and driver need from Linux: time, sockets, locks and shared memory."""
