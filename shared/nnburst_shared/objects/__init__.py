"""How a shared Python object is described, and how values travel to and from it."""
