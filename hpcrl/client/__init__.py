"""What the commands and the Python functions do to a run: start, stop, check and read it."""
