"""The hooks and stand-ins that record what a dataset does to an image."""
