"""Records torchvision's functionals and decoders, and takes shortcuts through its usual recipes."""
