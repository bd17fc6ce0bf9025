"""The coordinator: it starts and replaces the other roles, and decides when the run ends."""
