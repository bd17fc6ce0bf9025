"""This package holds the code behind the commands and the Python API, which start, stop and read runs."""
