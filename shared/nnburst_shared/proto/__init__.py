"""Stubs generated from proto/hal.proto by `make stubs`."""
