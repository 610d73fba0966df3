"""Exact values of explicit models."""
