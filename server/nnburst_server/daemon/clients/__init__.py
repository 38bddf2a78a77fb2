"""Sessions, and the objects that a session can own."""
