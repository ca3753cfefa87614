"""The one place where the simulated GPU knows a name inside prefetch.images."""


def image_kernels():
    """Where the function that launches image kernels is looked up, its name, and its reference."""
    from prefetch.images.backends.reference import ReferenceBackend
    from prefetch.images.backends.triton import TritonBackend

    return TritonBackend, "launch", ReferenceBackend.launch
