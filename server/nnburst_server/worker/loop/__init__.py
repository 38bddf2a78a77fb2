"""The Python side of the native loop."""
