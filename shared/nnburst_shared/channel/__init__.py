"""The burst channel: a mailbox in shared memory and a socket. hal.proto has the protocol."""
