"""Slurm: the job script, the process that keeps a job, and the launcher inside it."""
