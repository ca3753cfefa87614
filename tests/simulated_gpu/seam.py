"""The one place where the simulated GPU knows a name inside prefetch.images."""


def image_kernels():
    """Where the function that launches image kernels is looked up, its name, and its reference."""
    from prefetch.images.backends import execute

    return execute, "_run_kernel", execute.run_reference
