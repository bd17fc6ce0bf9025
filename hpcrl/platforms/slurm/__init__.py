"""Holds the Slurm platform: its scheduler, its job scripts, their batch processes and its launcher."""
