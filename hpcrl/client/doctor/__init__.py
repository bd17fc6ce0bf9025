"""`hpcrl doctor`: finds out whether a machine or a cluster can train, and what to do if not."""
