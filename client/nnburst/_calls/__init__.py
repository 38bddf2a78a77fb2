"""Carries a Model's calls to the driver, and recovers from its crashes."""
