"""Builds each role from the runtime, with the envs, Source and Controllers that the config asks for."""
