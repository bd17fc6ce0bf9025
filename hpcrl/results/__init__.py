"""This package makes figures, tables, videos, datasets, match results and standalone policies from runs."""
