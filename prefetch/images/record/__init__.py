"""The hooks, and the lazy images and tensors, that record what a dataset does to an image."""
