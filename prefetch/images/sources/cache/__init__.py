"""Decoded images, kept in host or device memory from one epoch to the next."""
