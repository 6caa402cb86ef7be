"""Frozen records and unit arithmetic. Nothing here does I/O."""
