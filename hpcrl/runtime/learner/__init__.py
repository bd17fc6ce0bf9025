"""Holds the parts of a learner rank: its training loop, its leases and its checkpoints."""
