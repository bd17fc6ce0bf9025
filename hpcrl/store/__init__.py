"""The run directory: a run's only durable state. Nothing here imports torch or MPI."""
