"""Assembles each role from `hpcrl.runtime` and the envs, source and controllers that the config names."""
