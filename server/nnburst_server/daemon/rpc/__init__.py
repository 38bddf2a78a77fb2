"""The gRPC servers and services."""
