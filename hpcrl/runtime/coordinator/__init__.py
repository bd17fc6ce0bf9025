"""Holds the coordinator, which starts and replaces the other roles and decides when the run ends."""
