"""Holds the code for the run directory, a run's only durable state. None of it imports torch or MPI."""
