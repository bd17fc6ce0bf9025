"""Reads episodes from HDF5 files in hpcrl's, Minari's and D4RL's layouts, and writes them in hpcrl's."""
