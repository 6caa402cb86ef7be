"""Each command's text, for the terminal."""
