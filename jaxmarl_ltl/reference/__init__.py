"""Plain-Python games and wrappers, for comparison only."""
