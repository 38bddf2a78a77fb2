"""Sees what a building reads, since that belongs to the object's identity."""
