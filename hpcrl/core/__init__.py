"""Holds what all other packages build on: errors, seeds, the clock, retries, restarts and processes."""
