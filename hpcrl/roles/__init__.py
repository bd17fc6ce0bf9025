"""The processes of a run. Nothing here knows which scheduler started them."""
