"""Compiled kernels for sparse linear algebra, and the distributed truncated SVD."""
