"""What the kernels in ../ops share. Nothing here imports Triton until a kernel is launched."""
