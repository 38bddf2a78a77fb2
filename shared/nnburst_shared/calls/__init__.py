"""The rules of a call, for `Model` in the client and the Open Inference Protocol in the daemon.

Each side brings its own bursts and pools, and so does all the I/O.
"""
