"""Making one snapshot of several inputs, if they are of one machine."""
