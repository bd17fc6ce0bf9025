"""Holds the collector, which steps envs and sends the unrolls to the learner ranks."""
