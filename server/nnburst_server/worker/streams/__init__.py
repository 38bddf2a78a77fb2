"""State that stays in the driver: outputs that become the inputs of a client's next call."""
