"""Decodes JPEGs on the GPU, to the pixels that libjpeg-turbo gives.

A worker puts each file's scan in the batch (scans.py, in the format of layout.py). The main process launches the
kernels (launches.py), and afterwards has the CPU make any image that they flagged (decoder.py).
"""
