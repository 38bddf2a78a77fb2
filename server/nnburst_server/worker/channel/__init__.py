"""A client's channel and burst: its mailbox, memory tokens, bound requests and cancellation."""
