"""Implements the roles of a run. `hpcrl.roles` supplies their launcher, league and dataset parts."""
