"""Starts, watches and replaces worker processes."""
