"""Readers of benchmark output, and holding predictions against it."""
