"""Holds the actors, and the loops that step envs to make unrolls or whole episodes."""
