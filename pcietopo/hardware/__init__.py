"""What we know of chips, GPUs and CPUs, as tables. Add a row to teach pcietopo a part."""
