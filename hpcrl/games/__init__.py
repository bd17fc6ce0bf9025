"""This package holds the `Game` interface for multi-player envs, and adapters for particular games."""
