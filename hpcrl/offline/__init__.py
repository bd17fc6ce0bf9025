"""Episodes in HDF5 files: hpcrl's own layout, Minari's and D4RL's."""
