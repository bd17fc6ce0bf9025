"""This package holds `hpcrl doctor`, which tests whether a machine or a cluster can train."""
