"""The rules of a call, for `Model` in the client and the Open Inference Protocol in the daemon.

Nothing here does I/O. Each side brings its own bursts and pools.
"""
