"""Records Pillow's calls, on PIL images that have no pixels yet."""
