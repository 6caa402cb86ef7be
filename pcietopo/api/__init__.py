"""The public functions. Each command of the program is one call of these."""
