"""Moves the new worker of a shared object into the environment that the object asks for."""
