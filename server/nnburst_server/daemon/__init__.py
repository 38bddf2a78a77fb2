"""The gRPC services, the table of who owns what, and supervision. It runs no model."""
