"""Scalar versions of the games."""
