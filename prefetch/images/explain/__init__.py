"""The words for what ran where, and why: for plan(), report() and the warnings."""
