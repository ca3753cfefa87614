"""Opening image files, and decoding as little of them as possible."""
