"""The types, errors, limits and rules that client and driver agree on. No I/O."""
