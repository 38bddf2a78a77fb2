"""Decides which call runs next, and on which thread."""
