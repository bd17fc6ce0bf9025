"""What deterministic=True costs on W1, where the runtime matters most."""

from common import machine, spread
from speed import measure

if __name__ == "__main__":
    ratios = [
        measure("w1", "hpcrl", "deterministic=True").per_second / measure("w1", "hpcrl").per_second
        for _ in range(3)
    ]
    print(f"Deterministic to ordinary speed, as median (range) of 3 rounds, on {machine()}: {spread(ratios)}")
