"""A learner rank: its training loop, its leases and its checkpoints."""
