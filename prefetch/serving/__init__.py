"""Our workers underneath a DataLoader that other code iterates, for a wrapper and for a launched script alike."""
