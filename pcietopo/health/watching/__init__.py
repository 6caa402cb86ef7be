"""Following links and errors over time."""
