"""Tries a config without starting a run: briefly before each start, and thoroughly for `hpcrl check`."""
