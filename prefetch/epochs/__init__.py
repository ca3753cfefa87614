"""What to load, and in which order."""
