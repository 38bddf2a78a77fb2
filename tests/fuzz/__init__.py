"""Fuzz targets. Each module has `seeds()`, and `run(data)`, which may raise only nnburst.Error."""

TARGETS = (
    *("mailbox", "requests", "graphs", "outline", "cache", "http", "config"),
    *("stored_names", "channel_messages", "object_messages", "object_records", "values"),
    *("bodies", "logs", "call_table", "kernel_files"),
)
