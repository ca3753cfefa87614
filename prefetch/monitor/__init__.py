"""Counters and warnings. The engine feeds them, and the tools read them."""
