"""Errors, seeds, the clock, retries, restarts and processes: what every other package builds on."""
