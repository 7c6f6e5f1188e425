"""Triton kernels for the fused route."""
