"""The plan of a batch's outputs, and the back ends that fill it."""
