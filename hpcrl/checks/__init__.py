"""This package holds the checks of a config that run before each start and in `hpcrl check`."""
