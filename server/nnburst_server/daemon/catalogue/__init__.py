"""Which models the driver holds, and where their content is."""
