"""Searches for good settings: draws trials, scores and compares their runs, and keeps the best config."""
