"""The HAL's graph models: their types, their operations' signatures, and their rules."""
