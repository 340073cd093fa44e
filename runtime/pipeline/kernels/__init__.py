"""The pipeline's Numba kernels."""
