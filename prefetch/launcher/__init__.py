"""`python -m prefetch` and install(): every DataLoader of a program is served, and the program cannot tell.

Only server.py and summary.py import torch, and they are imported when the first DataLoader is iterated.
"""
