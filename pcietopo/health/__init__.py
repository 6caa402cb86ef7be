"""The checks of a machine's health, once or over time. Each rule is a small named function."""
