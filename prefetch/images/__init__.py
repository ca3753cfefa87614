"""Offload: a worker records what a transform would do, and the device does it for the whole batch."""
