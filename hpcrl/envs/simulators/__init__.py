"""Adapters for batched simulators, one module each. `config/simulators.py` lists them."""
