"""What is made from a run: figures, tables, videos and standalone policies."""
