"""What ran where, where the time went, and what to change."""
