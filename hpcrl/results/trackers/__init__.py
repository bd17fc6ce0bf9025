"""This package uploads runs' metrics to experiment trackers, for `hpcrl sync`."""
