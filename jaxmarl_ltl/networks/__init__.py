"""Torsos, heads, and a team's parameters."""
