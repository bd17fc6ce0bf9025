"""Holds the code that starts, finds and stops runs and roles. None of it imports torch or starts MPI."""
