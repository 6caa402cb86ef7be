"""Terminal text, DOT and files. Text from users and devices stays text in all of them."""
