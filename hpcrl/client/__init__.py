"""Starts, resumes and stops runs, sweeps and searches, for the commands and the Python API alike."""
