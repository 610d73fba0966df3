"""Timing our programs, and our peers'."""
