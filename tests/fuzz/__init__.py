"""Fuzz targets. Each module has `seeds()`, and `run(data)`, which may raise only nnburst.Error."""

TARGETS = "mailbox", "requests", "graphs", "outline", "cache", "http", "config"
